//! Safe verbs, the EFA rings and the registration cache.
