//! The figures of a run, and their tables.

use std::fmt::{self, Display, Formatter};

use anyhow::Result;
use fabric_client::sys::{FI_MAJOR, FI_MINOR};
use serde::{Deserialize, Serialize};

use super::protocol::Side;

/// A cache line crosses faster than this between CPUs that share a cache, and slower otherwise.
const SHARED_CACHE_NS: f64 = 130.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Metric {
    Instructions,
    Time,
    Bytes,
}

impl Display for Metric {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Instructions => "instructions",
            Self::Time => "nanoseconds",
            Self::Bytes => "bytes",
        })
    }
}

/// The cost of one operation.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Figure {
    pub total: f64,
    /// Posting sends, reading their CQ, posting receives, and reading theirs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phases: Option<[f64; 4]>,
    /// The part of the total that is spent in rdma-core.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocations: Option<f64>,
}

impl Figure {
    pub fn of(total: f64) -> Self {
        Self { total, ..Self::default() }
    }

    pub fn of_phases(phases: [f64; 4]) -> Self {
        Self { phases: Some(phases), ..Self::of(phases.iter().sum()) }
    }

    fn own(&self) -> Option<f64> {
        Some(self.total - self.driver?)
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Error(String),
    #[serde(untagged)]
    Figure(Figure),
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub case: String,
    pub metric: Metric,
    pub ours: Option<Outcome>,
    pub stock: Option<Outcome>,
    /// Nanoseconds for one cache line between the two CPUs, while the samples were taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub crossing: Option<f64>,
}

impl Row {
    pub fn is_far(crossing: Option<f64>) -> bool {
        crossing.is_some_and(|ns| ns > SHARED_CACHE_NS)
    }

    fn outcome(&self, side: Side) -> Option<&Outcome> {
        match side {
            Side::Ours => self.ours.as_ref(),
            Side::Stock => self.stock.as_ref(),
        }
    }

    pub fn figure(&self, side: Side) -> Option<&Figure> {
        match self.outcome(side)? {
            Outcome::Figure(figure) => Some(figure),
            Outcome::Error(_) => None,
        }
    }

    fn ratio_of(&self, part: impl Fn(&Figure) -> Option<f64>) -> Option<f64> {
        let ratio = part(self.figure(Side::Ours)?)? / part(self.figure(Side::Stock)?)?;
        ratio.is_finite().then_some(ratio)
    }

    pub fn ratio(&self) -> Option<f64> {
        self.ratio_of(|figure| Some(figure.total))
    }

    /// The heading of the table that the row belongs in.
    fn table(&self) -> String {
        let mut parts = self.case.split('/');
        let (suite, second) = (parts.next().unwrap_or(""), parts.next().unwrap_or(""));
        let title = match suite {
            "host" if Self::is_far(self.crossing) => "host, CPUs with separate caches".into(),
            "host" => "host, CPUs that share a cache".into(),
            "sweep" | "net" => format!("{suite}/{second}"),
            _ => suite.to_owned(),
        };
        let touch = if self.case.contains("-touch/") { ", data written and read" } else { "" };
        format!("{title}{touch}: {}", self.metric)
    }
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub libfabric: String,
    pub cpu: String,
    /// `softnic`, or `card`.
    pub device: &'static str,
    pub rows: Vec<Row>,
}

impl Report {
    pub fn new(on_card: bool) -> Result<Self> {
        let version = fabric_client::library_version()?;
        let cpuinfo = std::fs::read_to_string("/proc/cpuinfo")?;
        let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        Ok(Self {
            libfabric: format!("{}.{}", FI_MAJOR(version), FI_MINOR(version)),
            cpu: model.map_or(std::env::consts::ARCH, |(_, name)| name).to_owned(),
            device: if on_card { "card" } else { "softnic" },
            rows: Vec::new(),
        })
    }

    pub fn failures(&self, side: Side) -> usize {
        self.rows.iter().filter(|row| matches!(row.outcome(side), Some(Outcome::Error(_)))).count()
    }

    /// The rows under their headings, in the order of first appearance.
    pub fn tables(&self) -> Vec<(String, Vec<&Row>)> {
        let mut tables: Vec<(String, Vec<&Row>)> = Vec::new();
        for row in &self.rows {
            let heading = row.table();
            match tables.iter_mut().find(|(known, _)| *known == heading) {
                Some((_, rows)) => rows.push(row),
                None => tables.push((heading, vec![row])),
            }
        }
        tables
    }
}

/// Three significant digits, or more for whole numbers.
pub fn number(value: f64) -> String {
    match value {
        0.0 => "0".into(),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => format!("{value:.0}"),
    }
}

fn cells(row: &Row) -> [(&'static str, Option<String>); 11] {
    let (ours, stock) = (row.figure(Side::Ours), row.figure(Side::Stock));
    let phases = |figure: Option<&Figure>| {
        let phases = figure?.phases.filter(|phases| phases[1..] != [0.0; 3])?;
        Some(phases.map(|cost| format!("{cost:5.0}")).join(" "))
    };
    let allocations = |figure: Option<&Figure>| figure?.allocations.map(number);
    let crossing = row.crossing.filter(|_| row.case.contains("latency"));
    [
        ("ours", ours.map(|figure| number(figure.total))),
        ("stock", stock.map(|figure| number(figure.total))),
        ("ratio", row.ratio().map(number)),
        ("without rdma-core", row.ratio_of(Figure::own).map(number)),
        ("limit", row.crossing.map(number)),
        ("ratio above limit", row.ratio_of(|figure| Some(figure.total - crossing?)).map(number)),
        ("ours: send  cq  recv    cq", phases(ours)),
        ("stock: send cq  recv    cq", phases(stock)),
        ("in rdma-core", ours.and_then(|figure| figure.driver).filter(|&cost| cost > 0.0).map(number)),
        ("our mallocs", allocations(ours)),
        ("stock mallocs", allocations(stock)),
    ]
}

fn write_table(f: &mut Formatter, rows: &[&Row]) -> fmt::Result {
    let grid: Vec<_> = rows.iter().map(|row| cells(row)).collect();
    let name_width = rows.iter().map(|row| row.case.len()).max().unwrap_or(0);
    let mut lines = vec![format!("{:name_width$}", "case")];
    lines.extend(rows.iter().map(|row| format!("{:name_width$}", row.case)));
    for (column, (title, _)) in grid[0].iter().enumerate() {
        let values: Vec<_> = grid.iter().map(|cells| cells[column].1.as_deref()).collect();
        let Some(widest) = values.iter().flatten().map(|value| value.len()).max() else {
            continue;
        };
        let width = widest.max(title.len());
        for (line, value) in lines.iter_mut().zip([Some(*title)].into_iter().chain(values)) {
            *line += &format!("  {:>width$}", value.unwrap_or("-"));
        }
    }
    writeln!(f, "{}", lines.join("\n"))
}

fn write_summary(f: &mut Formatter, rows: &[&Row]) -> fmt::Result {
    let mut ratios: Vec<_> =
        rows.iter().filter_map(|row| Some((row.ratio().filter(|&r| r > 0.0)?, &row.case))).collect();
    if ratios.len() < 2 {
        return Ok(());
    }
    let mean = ratios.iter().map(|(ratio, _)| ratio.ln()).sum::<f64>() / ratios.len() as f64;
    writeln!(f, "geometric mean of {} ratios: {:.3}", ratios.len(), mean.exp())?;
    ratios.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (ratio, case) in ratios.iter().take((ratios.len() / 8).min(10)) {
        writeln!(f, "  among the worst: {ratio:.2} {case}")?;
    }
    Ok(())
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "libfabric {}, {}, {}", self.libfabric, self.cpu, self.device)?;
        for (heading, rows) in self.tables() {
            writeln!(f, "\n== {heading}")?;
            write_table(f, &rows)?;
            write_summary(f, &rows)?;
            for side in [Side::Ours, Side::Stock] {
                let mut errors: Vec<_> = rows
                    .iter()
                    .filter_map(|row| match row.outcome(side)? {
                        Outcome::Error(error) => Some((error, &row.case)),
                        Outcome::Figure(_) => None,
                    })
                    .collect();
                errors.sort_by_key(|(error, _)| *error);
                for alike in errors.chunk_by(|a, b| a.0 == b.0) {
                    let (error, case) = alike[0];
                    let more = match alike.len() - 1 {
                        0 => String::new(),
                        others => format!(" and {others} more"),
                    };
                    writeln!(f, "{side:?} failed {case}{more}: {error}")?;
                }
            }
        }
        Ok(())
    }
}
