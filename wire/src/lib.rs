//! Packets of the EFA RDM protocol, version 4.
