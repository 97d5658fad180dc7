//! The libraries in use, which providers win, and settings that no one reads.

use std::env;

use anyhow::Result;
use fabric_client::{Info, sys::*};
use serde::{Deserialize, Serialize};

use super::{Findings, Probe};
use crate::install;

/// Variables that are read, but that some or all releases of libfabric don't list.
const UNLISTED: &[&str] = &[
    "FI_EFA_ENABLE_HIGH_PPS",
    "FI_EFA_USE_HW_CNTR",
    "FI_HMEM",
    "FI_HMEM_CUDA_USE_DMABUF",
    "FI_HMEM_DISABLE_P2P",
    "FI_VERSION",
];

#[derive(Serialize, Deserialize)]
pub struct Survey {
    version: u32,
    /// The paths of the libraries that the process had mapped.
    libraries: Vec<String>,
    /// Each one's name and version, and whether it is ours.
    providers: Vec<(String, u32, bool)>,
    settings: Vec<String>,
}

pub fn survey() -> Result<Survey> {
    let version = fabric_client::library_version()?;
    let providers = Info::empty().query(None, None, FI_PROV_ATTR_ONLY).unwrap_or_default();
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let mut libraries: Vec<_> = maps.lines().filter_map(|line| Some(line[line.find('/')?..].to_owned())).collect();
    libraries.dedup();
    Ok(Survey {
        version,
        libraries,
        providers: providers
            .iter()
            .map(|info| (info.provider_name(), info.fabric().prov_version, info.is_ours()))
            .collect(),
        settings: fabric_client::settings()?.into_iter().map(|(name, _)| name).collect(),
    })
}

impl Survey {
    fn library(&self, beginnings: &[&str]) -> Option<&str> {
        let is_named = |path: &&String| {
            let file = path.rsplit('/').next().unwrap_or_default();
            beginnings.iter().any(|beginning| file.starts_with(beginning))
        };
        self.libraries.iter().find(is_named).map(String::as_str)
    }
}

fn dotted(version: u32) -> String {
    format!("{}.{}", FI_MAJOR(version), FI_MINOR(version))
}

/// Gives whether libfabric could start.
pub fn check(findings: &mut Findings) -> bool {
    let probed = Probe::Survey.ask::<Survey>(&[]);
    let survey = match probed.outcome {
        Ok(survey) => survey,
        Err(error) => {
            let advice = "install libfabric 1.17 or later where the loader finds it, and unset any variable named here";
            findings.fail("libfabric", format!("{error}: {}", probed.log.join(" ")), advice);
            return false;
        }
    };
    let libfabric = format!("{} ({})", dotted(survey.version), survey.library(&["libfabric.so"]).unwrap_or("?"));
    if survey.version < FI_VERSION(1, 17) {
        findings.warn("libfabric", libfabric, "oxfab needs 1.17 or later");
    } else {
        findings.ok("libfabric", libfabric);
    }
    if let Some(path) = survey.library(&["libibverbs.so"]) {
        // The file is named libibverbs.so.1.ABI.RELEASE.PATCH.
        let release = path.rsplit_once(".so.").and_then(|(_, numbers)| numbers.splitn(3, '.').nth(2));
        findings.ok("rdma-core", format!("{} ({path})", release.unwrap_or("unknown release")));
    }
    for name in ["efa", "verbs"] {
        check_winner(findings, &survey, name);
    }
    let variables = env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    for (variable, nearest) in misspelt(variables, &survey.settings) {
        let advice = nearest.map_or("`fi_info -e` lists the settings".into(), |name| format!("did you mean {name}?"));
        findings.warn("settings", format!("nothing reads {variable}"), advice);
    }
    true
}

fn check_winner(findings: &mut Findings, survey: &Survey, name: &str) {
    let topic = format!("provider {name}");
    let version = |ours| survey.providers.iter().find(|found| found.0 == name && found.2 == ours).map(|found| found.1);
    let stock = version(false).map(|version| format!("stock {}", dotted(version)));
    let filter = env::var("FI_PROVIDER").unwrap_or_default();
    let (negated, list) = filter.strip_prefix('^').map_or((false, &filter[..]), |list| (true, list));
    if !list.is_empty() && list.split([',', ';']).any(|entry| entry.eq_ignore_ascii_case(name)) == negated {
        return findings.warn(
            &topic,
            format!("FI_PROVIDER={filter} hides it"),
            "unset FI_PROVIDER, or add it to the list",
        );
    }
    if let Some(version) = version(true) {
        let file = survey.library(&[&format!("lib{name}_fi"), &format!("lib{name}-fi")]).unwrap_or("?");
        let reason = stock.map_or(String::new(), |stock| format!(", whose version outranks {stock}"));
        return findings.ok(&topic, format!("oxfab {} ({file}){reason}", dotted(version)));
    }
    let cause = match env::var("FI_PROVIDER_PATH") {
        Ok(path) => format!("libfabric loaded no oxfab provider from FI_PROVIDER_PATH={path}"),
        Err(_) => "FI_PROVIDER_PATH is unset, and oxfab is not enabled for the whole machine".into(),
    };
    let directory =
        install::providers().map_or("the directory of our providers".into(), |path| path.display().to_string());
    let advice = format!("set FI_PROVIDER_PATH to {directory}; if it is, `FI_LOG_LEVEL=warn fi_info -l` shows why");
    findings.warn(&topic, format!("{}: {cause}", stock.unwrap_or("none".into())), advice);
}

/// The variables that look like libfabric's and are not, each with the setting most like it.
fn misspelt(variables: impl Iterator<Item = String>, settings: &[String]) -> Vec<(String, Option<&String>)> {
    let is_unknown = |variable: &String| {
        variable.to_ascii_uppercase().starts_with("FI_")
            && !settings.contains(variable)
            && !UNLISTED.contains(&&variable[..])
    };
    let with_nearest = |variable: String| {
        let distance = |setting: &&String| strsim::damerau_levenshtein(setting, &variable.to_ascii_uppercase());
        let nearest = settings.iter().min_by_key(distance).filter(|setting| distance(setting) <= variable.len() / 4);
        (variable, nearest)
    };
    variables.filter(is_unknown).map(with_nearest).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_unknown_variables_are_reported_and_only_close_names_suggested() {
        let settings = ["FI_EFA_IFACE", "FI_LOG_LEVEL"].map(String::from);
        let variables = ["PATH", "FI_EFA_IFACE", "FI_EFA_IFCAE", "fi_log_level", "FI_SOMETHING_ELSE"].map(String::from);
        let found = super::misspelt(variables.into_iter(), &settings);
        let nearest: Vec<_> = found.iter().map(|(_, nearest)| nearest.map(String::as_str)).collect();
        assert_eq!(nearest, [Some("FI_EFA_IFACE"), Some("FI_LOG_LEVEL"), None]);
    }

    #[test]
    fn gpu_settings_are_known_though_libfabric_omits_them_and_a_shared_prefix_is_no_likeness() {
        let settings = ["FI_EFA_RX_SIZE".to_owned()];
        let variables = ["FI_HMEM", "FI_HMEM_CUDA_USE_DMABUF", "FI_EFA_FORK_SAFE"].map(String::from);
        assert_eq!(super::misspelt(variables.into_iter(), &settings), [("FI_EFA_FORK_SAFE".to_owned(), None)]);
    }
}
