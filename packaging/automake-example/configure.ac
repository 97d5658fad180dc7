AC_INIT([example], [1.0])
AM_INIT_AUTOMAKE([1.14 foreign tar-pax -Wall -Werror])
AC_CONFIG_FILES([Makefile])
AC_OUTPUT
