# The targets install what this machine lacks; see scripts/setup.
#
#   make             build everything into target/release
#   make demo        run stock fi_pingpong, with data checks, through our provider
#   make test        lints, unit tests, and a selection of end-to-end tests on each stack
#   make test-full   all tests: every fabtests route, the packages, and aarch64 under emulation
#   make install     install under PREFIX (and DESTDIR); make uninstall removes it
#   make deb         build a Debian package in target/dist; make tarball, an archive for other systems

# No libfabric looks for providers here, so installing changes no job.
PREFIX ?= /opt/oxfab
CARGO ?= cargo
export CARGO PREFIX DESTDIR

.PHONY: build demo test test-full install uninstall deb tarball clean
.NOTPARALLEL:

build:
	@scripts/setup build
	$(CARGO) build --release --locked

demo: build
	@scripts/setup demo
	@scripts/demo

test:
	@scripts/test

test-full:
	@scripts/test full

# Under sudo, root has no Rust toolchain and must not own the build: run `make` first.
install: $(if $(SUDO_USER),,build)
	@packaging/install "$$DESTDIR$$PREFIX"

uninstall:
	@packaging/install --remove "$$DESTDIR$$PREFIX"

deb tarball: build
	@packaging/package $@

clean:
	$(CARGO) clean
