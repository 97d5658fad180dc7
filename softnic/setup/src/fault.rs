//! The rules that `--fail` takes.

use std::str::FromStr;

use clap::ValueEnum;

pub const HELP: &str = "Inject a fault; may be repeated. RULE is KIND[,KEY=VALUE...].

Kinds:
  before     an SRD or RC request fails and is not delivered
  after      an SRD or RC request is delivered, but fails as if its ACK were lost
  delay      a request is held back for ms milliseconds
  late       a request is delivered, and its completion held back for ms milliseconds
  drop       a UD datagram is lost
  register   a memory registration fails with ENOMEM
  break      the card's RC queue pairs enter the error state
  port-down  the card's port goes down
  port-up    and comes up again
  fatal      the card fails for every context that has it open

Keys:
  at=N[+N...]       at these operations, which each process counts from 1 (default: 1)
  every=N           at every Nth operation
  rate=P,seed=S     at each operation with probability P
  op=OP             count only send, write, read or atomic requests
  host=N, device=N  count only on this host or card
  status=N          the status of the failed request (default: 13 on EFA, 12 on RC)
  ms=N              for delay and late (default: 100)";

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Kind {
    Before,
    After,
    Delay,
    Late,
    Drop,
    Register,
    Break,
    PortDown,
    PortUp,
    Fatal,
}

impl Kind {
    /// Whether it happens to a whole card rather than to one operation.
    pub fn strikes_card(self) -> bool {
        matches!(self, Self::Break | Self::PortDown | Self::PortUp | Self::Fatal)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Class {
    Send,
    Write,
    Read,
    Atomic,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Trigger {
    Next,
    At(Vec<u64>),
    Every(u64),
    Rate(f64),
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub kind: Kind,
    pub trigger: Trigger,
    pub seed: u64,
    pub class: Option<Class>,
    pub host: Option<u16>,
    pub device: Option<u16>,
    pub status: Option<u8>,
    pub milliseconds: u32,
}

/// Parses a decimal or 0x-prefixed number.
pub fn number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let text = text.trim().to_lowercase();
    let parsed = match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    let value = parsed.map_err(|_| format!("'{text}' is not a number"))?;
    T::try_from(value).map_err(|_| format!("{text} is too large"))
}

fn ordinal(text: &str) -> Result<u64, String> {
    match number(text)? {
        0 => Err("operations are counted from 1".into()),
        count => Ok(count),
    }
}

fn choice<T: ValueEnum>(text: &str) -> Result<T, String> {
    T::from_str(text, true).map_err(|_| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        let names: Vec<_> = values.map(|value| value.get_name().to_owned()).collect();
        format!("'{text}' is not one of {}", names.join(", "))
    })
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.split(',').map(str::trim);
        let mut rule = Self {
            kind: choice(parts.next().unwrap_or_default())?,
            trigger: Trigger::Next,
            seed: 0,
            class: None,
            host: None,
            device: None,
            status: None,
            milliseconds: 100,
        };
        for part in parts {
            let (key, value) = part.split_once('=').ok_or(format!("'{part}' is not KEY=VALUE"))?;
            let (key, value) = (key.trim().to_lowercase(), value.trim());
            match key.as_str() {
                "at" | "every" | "rate" if rule.trigger != Trigger::Next => {
                    return Err("give only one of at, every and rate".into());
                }
                "at" => rule.trigger = Trigger::At(value.split('+').map(ordinal).collect::<Result<_, _>>()?),
                "every" => rule.trigger = Trigger::Every(ordinal(value)?),
                "rate" => match value.parse() {
                    Ok(rate @ 0.0..=1.0) => rule.trigger = Trigger::Rate(rate),
                    _ => return Err(format!("rate '{value}' is not between 0 and 1")),
                },
                "seed" => rule.seed = number(value)?,
                "op" => rule.class = Some(choice(value)?),
                "host" => rule.host = Some(number(value)?),
                "device" => rule.device = Some(number(value)?),
                "status" => rule.status = Some(number(value)?),
                "ms" => rule.milliseconds = number(value)?,
                _ => return Err(format!("unknown key '{key}'; see softnic --help")),
            }
        }
        if rule.host >= Some(crate::MAX_HOSTS) || rule.device >= Some(crate::MAX_DEVICES) {
            return Err("no such host or device".into());
        }
        Ok(rule)
    }
}
