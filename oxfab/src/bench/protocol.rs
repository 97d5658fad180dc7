//! What the benchmark and its workers say to each other: one JSON value a line, on a socket.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;

use anyhow::Result;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::report::{Figure, Metric};

const LONGEST_LINE: u64 = 1 << 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Ours,
    Stock,
}

/// Cases travel by name, so a worker runs nothing that is not in its own catalogue.
#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub case: String,
    pub side: Side,
    pub step: Step,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Step {
    /// Measure a case that needs one process.
    Sample(Metric),
    /// Open the endpoint for exchanges, and give its name.
    Open {
        cpu: Option<usize>,
    },
    Meet(Vec<u8>),
    Exchange {
        leads: bool,
    },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    pub figure: Figure,
    /// How many messages or calls the sample covered.
    pub operations: usize,
    pub name: Vec<u8>,
}

pub type Reply = std::result::Result<Answer, String>;

pub struct Channel(BufReader<File>);

impl Channel {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self(BufReader::new(socket.into().into()))
    }

    pub fn send(&mut self, value: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(value)? + "\n";
        Ok(self.0.get_mut().write_all(line.as_bytes())?)
    }

    /// Gives `None` once the other end has closed.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut line = String::new();
        if self.0.by_ref().take(LONGEST_LINE).read_line(&mut line)? == 0 {
            return Ok(None);
        }
        Ok(Some(serde_json::from_str(&line)?))
    }
}
