//! How a connection's faults reach the control thread, and its failed entries the engine.

use std::fmt::Display;
use std::time::Instant;

use rdma::sys;
use shim::{Error, Fault};

use super::control::LONGEST_PAUSE;
use super::image::{Entry, Fate, Kind};
use super::lane::RECEIVE;
use super::state::{News, State};

/// How many outstanding operations the log names when a peer is lost.
const LISTED: usize = 8;

/// The error for a status that a second try would only repeat.
fn refusal(status: sys::ibv_wc_status::Type) -> Option<Error> {
    use sys::ibv_wc_status::*;
    match status {
        IBV_WC_REM_ACCESS_ERR | IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR => Some(Error::ACCESS),
        IBV_WC_LOC_LEN_ERR => Some(Error::MESSAGE_SIZE),
        IBV_WC_REM_INV_REQ_ERR => Some(Error::INVALID),
        _ => None,
    }
}

impl State {
    #[cold]
    pub fn report_break(&mut self, index: u32, cause: impl Display, status: i32) {
        let connection = &mut self.connections[index as usize];
        if std::mem::replace(&mut connection.session.broken, true) {
            return;
        }
        connection.is_open = false;
        if connection.peer.is_some() {
            log::warn!("the connection to {} broke, and is being made again: {cause}", connection.address);
        }
        // A connection that fails as soon as it is made must not keep a processor busy.
        let pause = connection.relapse().map(|_| (connection.silence / 4).min(LONGEST_PAUSE)).unwrap_or_default();
        let attempt = self.attempt(index);
        (attempt.due, attempt.cause, attempt.status) = (Instant::now() + pause, cause.to_string(), status);
        self.summons.call();
    }

    #[cold]
    pub fn report_failure(&mut self, lane: usize, error: rdma::Error) {
        self.cards[lane].fail(error);
        self.is_unusual = true;
        self.summons.call();
    }

    #[cold]
    pub fn take_failure(&mut self, lane: usize, completion: &sys::ibv_wc) {
        let (id, (status, vendor_status)) = (completion.wr_id(), completion.error().unwrap_or_default());
        if id & RECEIVE != 0 {
            self.lanes[lane].release(id as u32 as usize);
        }
        let Some(index) = self.lanes[lane].connection(completion.qp_num) else { return };
        if id & RECEIVE == 0 {
            let connection = &mut self.connections[index as usize];
            let is_refusal = refusal(status).is_some();
            connection.image.fail(id as u32, if is_refusal { status as u8 } else { 0 });
            // A refusal is an answer, so the path works.
            connection.was_refused |= is_refusal;
            self.drained |= id as u32 == connection.image.drain_number();
        }
        let cause = format_args!("{} (vendor status {vendor_status:#x})", rdma::status_text(status));
        self.report_break(index, cause, status as i32);
    }

    /// Fails whatever the connection holds and the peer is not known to have taken.
    pub fn abandon(&mut self, index: u32, taken: Option<u32>, fault: &Fault) {
        let connection = &mut self.connections[index as usize];
        let ended = connection.image.abandon(taken);
        let unsent = || ended.iter().filter(|(entry, fate)| *fate == Fate::Abandoned && entry.kind != Kind::Marker);
        if unsent().next().is_some() {
            let listed: Vec<_> = unsent().take(LISTED).map(|(entry, _)| entry.describe()).collect();
            let (address, text, count) = (connection.address, &fault.text, unsent().count());
            log::warn!("{address}: {text}. Outstanding: {count}, starting with {}", listed.join("; "));
        }
        self.end(index, ended, fault);
    }

    /// Reports entries that have left the image. `abandoned` is the fault for that fate.
    pub fn end(&mut self, index: u32, ended: Vec<(Entry, Fate)>, abandoned: &Fault) {
        for (mut entry, fate) in ended {
            let fault = match fate {
                Fate::Done => None,
                Fate::Abandoned => Some(abandoned.clone()),
                Fate::Refused => Some(Fault {
                    error: refusal(entry.refusal.into()).unwrap_or(Error::IO),
                    status: entry.refusal.into(),
                    text: format!(
                        "{} was refused: {}. Check its keys, bounds and access rights",
                        entry.describe(),
                        rdma::status_text(entry.refusal.into())
                    ),
                }),
                Fate::Unrepeatable => Some(Fault::new(
                    Error::CONNECTION_RESET,
                    format!("the connection broke during {}, which may land only once", entry.describe()),
                )),
            };
            if entry.kind != Kind::Marker {
                self.note(
                    index,
                    fault.map_or(News::Done(entry.token), |fault| News::Failed(entry.token, fault.into())),
                );
            }
            self.supplies.release(&mut entry);
        }
    }
}
