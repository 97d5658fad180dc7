//! A stream of every kind of operation, checked for exactly-once effect.

use std::cell::Cell;
use std::rc::Rc;

use crate::harness::*;

const SUM: Atomic = Atomic { datatype: FI_UINT64, op: FI_SUM };
/// Every message has one tag, so they match in the order in which they arrive.
const SIZES: [usize; 6] = [8, 100, 20_000, 200_003, 1000, 16];
const PIECE: usize = 5000;
const WRITE_DATA: u64 = 0xda7a;

pub struct Stream {
    pub from: Rc<Peer>,
    pub to: Rc<Peer>,
    out: [Buf; SIZES.len()],
    into: [Buf; SIZES.len()],
    source: Buf,
    /// One is read whole and unregistered, the other in registered parts.
    fetched: [Buf; 2],
    one: Buf,
    old_sums: Vec<Buf>,
    /// Plain, announced, injected and fenced writes go here, and a read comes from here.
    pieces: [Mr; 5],
    sum: Mr,
    rounds: Cell<usize>,
}

impl Stream {
    pub fn new(from: &Rc<Peer>, to: &Rc<Peer>) -> Self {
        Self {
            out: SIZES.map(Buf::new),
            into: SIZES.map(inbox),
            source: from.register(Buf::new(PIECE)).buf,
            fetched: [inbox(PIECE), from.register(inbox(PIECE)).buf],
            one: word(1),
            old_sums: inbox(16).split(2),
            pieces: [(); 5].map(|()| to.register(Buf::new(PIECE))),
            sum: to.register(word(0)),
            rounds: Cell::new(0),
            from: Rc::clone(from),
            to: Rc::clone(to),
        }
    }

    pub fn round(&self) {
        self.start();
        self.finish();
    }

    fn seed(&self, index: usize) -> usize {
        16 * self.rounds.get() + index
    }

    pub fn start(&self) {
        let (ep, [plain, announced, injected, fenced, readable]) = (&self.from.ep, &self.pieces);
        for (index, (out, into)) in self.out.iter().zip(self.into).enumerate() {
            out.write(&pattern(self.seed(index), out.len()));
            self.to.trecv(into, 1, 100 + index);
        }
        self.source.write(&pattern(self.seed(10), PIECE));
        readable.buf.write(&pattern(self.seed(11), PIECE));
        let send_with = |index: usize, context, flags| {
            post(|| ep.tsendmsg(&Msg { tag: 1, ..Msg::new(&self.out[index].into(), OTHER, context) }, flags));
        };

        post(|| ep.tinject(self.out[0], OTHER, 1));
        post(|| ep.write(self.source, OTHER, plain.remote(), 1));
        send_with(1, 2, FI_MORE);
        post(|| ep.read(self.fetched[0], OTHER, readable.remote(), 3));
        post(|| ep.fetch_atomic(SUM, self.one, self.old_sums[0], OTHER, self.sum.remote(), 4));
        post(|| ep.writedata(self.source, WRITE_DATA, OTHER, announced.remote(), 5));
        send_with(2, 6, 0);
        post(|| ep.inject_write(self.source.slice(0, 64), OTHER, injected.remote()));
        post(|| ep.atomic(SUM, self.one, OTHER, self.sum.remote(), 7));
        send_with(3, 8, 0);
        send_with(4, 9, FI_DELIVERY_COMPLETE);
        post(|| ep.fetch_atomic(SUM, self.one, self.old_sums[1], OTHER, self.sum.remote(), 10));
        let (parts, remote) = (Iov::new(&self.fetched[1].split(4)), [readable.remote().range(PIECE)]);
        post(|| ep.readmsg(&Msg { remote: &remote, ..Msg::new(&parts, OTHER, 13) }, 0));
        let (parts, remote) = (Iov::new(&self.source.split(3)), [fenced.remote().range(PIECE)]);
        post(|| ep.writemsg(&Msg { remote: &remote, ..Msg::new(&parts, OTHER, 11) }, 0));
        send_with(5, 12, FI_FENCE);
    }

    pub fn finish(&self) {
        let [plain, announced, injected, fenced, _] = self.pieces.each_ref().map(|region| region.buf);
        let mut seen = Vec::new();
        while seen.len() < SIZES.len() + 1 {
            let entry = self.to.received();
            if entry.flags & FI_REMOTE_WRITE != 0 {
                assert_eq!(entry.data, WRITE_DATA);
                assert_pattern(announced, self.seed(10));
                // The buffer is the target's again, so a replay must not touch it.
                announced.fill(UNTOUCHED);
                seen.push(99);
                continue;
            }
            let index = entry.context - 100;
            assert_eq!(entry.len, SIZES[index]);
            assert_pattern(self.into[index], self.seed(index));
            if index == 5 {
                assert_pattern(fenced, self.seed(10));
            }
            seen.push(entry.context);
        }
        seen.sort();
        assert!(seen.into_iter().eq(99..100 + SIZES.len()));
        assert!(self.from.sent_contexts(13).into_iter().eq(1..=13));

        assert_untouched(announced);
        assert_pattern(plain, self.seed(10));
        assert_bytes(injected.slice(0, 64), &pattern(self.seed(10), 64));
        self.fetched.into_iter().for_each(|fetched| assert_pattern(fetched, self.seed(11)));
        let before = 3 * self.rounds.replace(self.rounds.get() + 1) as u64;
        let sums = [self.old_sums[0], self.old_sums[1], self.sum.buf].map(|sum| sum.word(0));
        assert_eq!(sums, [before, before + 2, before + 3]);
    }
}

pub fn stream_hints() -> Info {
    hints(FI_FENCE).with(|hints| {
        let atomics = FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
        hints.tx_mut().msg_order |= atomics;
        hints.rx_mut().msg_order |= atomics;
    })
}

pub fn stream_peer() -> Rc<Peer> {
    peer_with(&stream_hints(), Setup::default(), |_| ())
}

/// A stream each way between two new endpoints, each of which has run once.
pub fn streams(a: Rc<Peer>, b: Rc<Peer>) -> [Stream; 2] {
    let (a, b) = introduce(a, b);
    let streams = [Stream::new(&a, &b), Stream::new(&b, &a)];
    streams.iter().for_each(Stream::round);
    streams
}

pub fn both_ways(streams: &[Stream; 2]) {
    streams.iter().for_each(Stream::start);
    streams.iter().for_each(Stream::finish);
}

pub fn assert_all_quiet(streams: &[Stream; 2]) {
    streams.iter().for_each(|stream| stream.from.assert_quiet());
}
