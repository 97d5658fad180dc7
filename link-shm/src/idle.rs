//! Keeping quiet neighbours cheap, and going to sleep.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::ShmLink;
use crate::ring::Wait;

/// Far longer than a store takes to leave a processor. See `Wait::LookAgain`.
const GRACE: Duration = Duration::from_millis(1);
/// How soon a sleeper retries what the system had no resources for.
const RETRY: Duration = Duration::from_millis(10);
/// A ring is parked once it has been silent for this long and for this many polls.
const SWEEP: Duration = Duration::from_millis(10);
const SWEEP_POLLS: u64 = 1024;
/// Watching this few rings costs less than parking them.
const ALWAYS_WATCHED: usize = 2;
/// With more rings than this, hearing from the bell costs less than looking at each.
pub const MOST_WATCHED: usize = 32;
/// A link that holds more than `TRIM_ABOVE` bytes frees the chunks of rings silent for this long.
const TRIM: Duration = Duration::from_secs(1);
const TRIM_ABOVE: usize = 1 << 20;
/// The polls between looks at the sockets, just after a connection. It doubles with each look.
const EAGER_POLLS: u64 = 64;

/// When to look at the sockets: at each tick of the kernel's clock, which takes no system call to
/// read, and sooner while connections are being made.
pub struct Schedule {
    polls: u64,
    due: u64,
    interval: u64,
    tick: (i64, i64),
    swept: (Instant, u64),
    /// How many times the bell has named a ring, in all and at the last sweep.
    pub calls: u64,
    calls_when_swept: u64,
    trimmed: Instant,
    /// Until then, a packet or a release may have slipped past a request to be told of it.
    in_doubt_until: Instant,
    is_armed: bool,
    is_alarm_set: bool,
}

impl Schedule {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            polls: 0,
            due: 0,
            interval: EAGER_POLLS,
            tick: (0, 0),
            swept: (now, 0),
            calls: 0,
            calls_when_swept: 0,
            trimmed: now,
            in_doubt_until: now,
            is_armed: false,
            is_alarm_set: false,
        }
    }

    /// A poll that found packets seldom stops to read the clock.
    #[inline(always)]
    pub fn is_due(&mut self, is_idle: bool) -> bool {
        self.polls += 1;
        (is_idle || self.polls.is_multiple_of(16)) && (self.polls >= self.due || tick() != self.tick)
    }

    /// Whether a whole crowd has rung the bell since the last sweep.
    pub fn has_heard_crowd(&self) -> bool {
        self.calls - self.calls_when_swept >= MOST_WATCHED as u64
    }

    pub fn expect_news(&mut self) {
        self.interval = EAGER_POLLS;
        self.due = self.due.min(self.polls + EAGER_POLLS);
    }
}

#[inline(always)]
fn tick() -> (i64, i64) {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    (time.tv_sec, time.tv_nsec)
}

impl ShmLink {
    /// Returns whether the sockets brought anything.
    #[cold]
    pub(crate) fn keep_house(&mut self) -> bool {
        let schedule = &mut self.schedule;
        schedule.tick = tick();
        schedule.interval = (schedule.interval * 2).min(1 << 32);
        schedule.due = schedule.polls + schedule.interval;

        let (now, polls) = (Instant::now(), schedule.polls);
        if now >= schedule.swept.0 + SWEEP && polls >= schedule.swept.1 + SWEEP_POLLS {
            schedule.swept = (now, polls);
            self.sweep(now);
        }
        if now >= self.schedule.trimmed + TRIM {
            self.schedule.trimmed = now;
            self.trim();
        }
        self.serve_sockets()
    }

    /// Parks the rings that have brought nothing since the last sweep, without waiting for the next.
    #[inline(never)]
    pub(crate) fn thin_out(&mut self) {
        let now = Instant::now();
        if now >= self.schedule.in_doubt_until {
            self.sweep(now);
        }
    }

    fn sweep(&mut self, now: Instant) {
        self.schedule.calls_when_swept = self.schedule.calls;
        if self.watched.len() <= ALWAYS_WATCHED {
            return;
        }
        let is_in_doubt = now < self.schedule.in_doubt_until;
        for place in (0..self.watched.len()).rev() {
            let neighbour = &mut self.neighbours[self.watched[place]];
            let received = neighbour.rings.received();
            if std::mem::replace(&mut neighbour.received_when_swept, received) == received {
                self.park(self.watched[place], is_in_doubt);
            }
        }
    }

    /// Stops watching a ring, once that is safe.
    fn park(&mut self, number: usize, is_in_doubt: bool) {
        let neighbour = &mut self.neighbours[number];
        neighbour.received_when_parked = neighbour.rings.received();
        match neighbour.rings.park() {
            Wait::LookAgain => self.schedule.in_doubt_until = Instant::now() + GRACE,
            Wait::Safe if !is_in_doubt => self.watched.remove(number),
            Wait::Safe | Wait::Over => {}
        }
        if self.neighbours[number].rings.reader.is_some() {
            self.offer_bell(number);
        }
    }

    fn trim(&mut self) {
        if self.budget.0 <= TRIM_ABOVE {
            return;
        }
        for (_, neighbour) in &mut self.neighbours {
            let Some(writer) = &mut neighbour.rings.writer else { continue };
            if std::mem::replace(&mut neighbour.sent_when_trimmed, writer.sent()) == writer.sent() {
                writer.shrink(&mut self.budget);
            }
        }
    }

    /// Ends the promise that `arm` made, by making the descriptor readable until the next `arm`.
    #[inline]
    pub(crate) fn rise(&mut self) {
        if self.schedule.is_armed {
            (self.schedule.is_armed, self.schedule.is_alarm_set) = (false, true);
            self.bell.rise();
            self.switchboard.sound_alarm();
        }
    }

    pub(crate) fn prepare_to_sleep(&mut self) -> Option<Duration> {
        const AWAKE: Option<Duration> = Some(Duration::ZERO);
        if self.has_work() {
            return AWAKE;
        }
        // The caller looks at whatever is found from here on, so that needs no alarm.
        self.schedule.is_armed = false;
        if std::mem::take(&mut self.schedule.is_alarm_set) {
            self.switchboard.clear_alarm();
        }
        self.serve_sockets();

        let now = Instant::now();
        let is_in_doubt = now < self.schedule.in_doubt_until;
        for place in (0..self.watched.len()).rev() {
            self.park(self.watched[place], is_in_doubt);
        }
        let (has_room, must_retry) = self.await_room();
        // What wakes the caller may be a socket, which the next idle `poll` must then look at.
        self.schedule.due = 0;
        self.schedule.is_armed = true;
        if !self.bell.sleep() || has_room || self.has_work() {
            return AWAKE;
        }
        let doubt = self.schedule.in_doubt_until.checked_duration_since(now);
        doubt.or((must_retry || self.switchboard.is_starved).then_some(RETRY))
    }

    fn has_work(&self) -> bool {
        self.bell.is_rung()
            || !self.gone.is_empty()
            || self.watched.iter().any(|&number| self.has_item(number))
            || self.transferring.iter().any(|&number| self.neighbours[number].transfers.can_advance())
    }

    /// Returns whether a blocked neighbour has room now, and whether one must be tried again later.
    fn await_room(&mut self) -> (bool, bool) {
        let (mut has_room, mut must_retry) = (false, false);
        for place in (0..self.blocked.len()).rev() {
            let number = self.blocked[place];
            if self.neighbours[number].rings.writer.is_none() {
                self.offer_ring(number);
            }
            match self.neighbours[number].rings.writer.as_mut().map(|writer| writer.await_room()) {
                Some(Wait::Over) => {
                    has_room = true;
                    self.blocked.remove(number);
                }
                Some(Wait::LookAgain) => self.schedule.in_doubt_until = Instant::now() + GRACE,
                Some(Wait::Safe) => {}
                None => must_retry = true,
            }
        }
        (has_room, must_retry)
    }
}
