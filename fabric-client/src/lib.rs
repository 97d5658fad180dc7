//! A safe libfabric application interface, for the tests and the oxfab tool.
