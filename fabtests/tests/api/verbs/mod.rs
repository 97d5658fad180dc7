//! The verbs provider's reliable connections.

/// softnic's options and the settings, for each link whose name starts with `rc`.
pub fn recipe(link: &str) -> (&'static str, &'static [(&'static str, &'static str)]) {
    match link {
        "rc" => ("--device ib", &[("FI_VERBS_ENABLE_SHM_TRANSFER", "0"), ("FI_VERBS_RECOVERY_TIMEOUT", "1")]),
        _ => panic!("no link is called {link}"),
    }
}
