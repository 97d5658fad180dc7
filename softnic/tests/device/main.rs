//! softnic as a program sees it, through the real libibverbs and its drivers.

mod efa;
mod faults;
mod ib;
mod launch;
mod launcher;
mod peer;
mod process;
mod strictness;
mod traffic;
mod verbs;
