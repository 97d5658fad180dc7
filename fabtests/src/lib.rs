//! Runs upstream's fabtests, MPI and our own tests through the C API.
