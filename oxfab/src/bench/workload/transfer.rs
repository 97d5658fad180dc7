//! Host cost: what the application's thread spends in the provider on a window of transfers.

use anyhow::{Result, ensure};
use fabric_client::{Atomic, Buf, Call, Family, Form, Iov, Mr, Msg, Node, Object, Operands, sys::*};

use super::{Patience, Provider, Reader, idle_names, post_all};
use crate::bench::case::{Receive, Shape, Transfer};
use crate::bench::meter::{Meter, Phase};
use crate::bench::protocol::Answer;
use crate::bench::report::Metric;

const WINDOW: usize = 32;
const CONTEXT: usize = size_of::<fi_context2>();

/// A sender and a receiver for each thread. The senders share one domain, the receivers another.
pub struct Pairs {
    pub shape: Shape,
    pairs: Vec<Pair>,
}

struct Pair {
    provider: Provider,
    registered: bool,
    sender: Node,
    receiver: Node,
    to_receiver: fi_addr_t,
    to_sender: fi_addr_t,
    /// The sender's and the receiver's memory; it grows with the cases.
    arenas: [Mr; 2],
    contexts: Buf,
    reader: Reader,
    /// The case that the endpoints last ran.
    warm: String,
}

struct Slot {
    buf: Buf,
    from: fi_addr_t,
    tag: u64,
    ignore: u64,
    context: usize,
}

/// One window of operations, ready to post.
struct Window {
    call: Call,
    receive: Receive,
    sends: Vec<Operands>,
    receives: Vec<Slot>,
    send_entries: usize,
    receive_entries: usize,
    /// Whether a card could finish the operation with the target's CPU idle.
    one_sided: bool,
}

impl Pairs {
    pub fn open(provider: Provider, shape: Shape) -> Result<Self> {
        let (info, setup) = (provider.find(shape)?, provider.setup());
        let mut pairs: Vec<Pair> = Vec::new();
        for _ in 0..shape.threads {
            let (sender, receiver) = match pairs.first() {
                None => (Node::prepare(&info, &setup)?, Node::prepare(&info, &setup)?),
                Some(first) => (first.sender.sibling(&setup)?, first.receiver.sibling(&setup)?),
            };
            pairs.push(Pair::join(provider, shape, sender, receiver)?);
        }
        Ok(Self { shape, pairs })
    }

    pub fn sample(&mut self, transfer: &Transfer, metric: Metric) -> Result<Answer> {
        let (first, others) = self.pairs.split_first_mut().expect("at least one thread");
        std::thread::scope(|scope| {
            let spawn = |pair: &'_ mut Pair| pair.sample(transfer, metric);
            let threads: Vec<_> = others.iter_mut().map(|pair| scope.spawn(move || spawn(pair))).collect();
            let answer = first.sample(transfer, metric)?;
            for thread in threads {
                thread.join().expect("the thread finishes")?;
            }
            Ok(answer)
        })
    }
}

impl Pair {
    fn join(provider: Provider, shape: Shape, sender: Node, receiver: Node) -> Result<Self> {
        for (node, events) in [(&sender, FI_SEND | FI_WRITE), (&receiver, FI_RECV)] {
            if shape.counters {
                node.ep.bind(&node.domain.counter(FI_WAIT_NONE)?, events)?;
            }
            if shape.packs_tightly {
                node.ep.setopt(FI_OPT_MIN_MULTI_RECV, 1usize)?;
            }
            node.ep.enable()?;
            if shape.idle_addresses > 0 {
                let names = idle_names(&node.ep.name()?, shape.idle_addresses);
                node.av.insert_many(&names, shape.idle_addresses, 0)?;
            }
        }
        let mut pair = Self {
            provider,
            registered: shape.registered,
            to_receiver: sender.meet(&receiver)?,
            to_sender: receiver.meet(&sender)?,
            arenas: [sender.domain.register(Buf::new(1))?, receiver.domain.register(Buf::new(1))?],
            sender,
            receiver,
            contexts: Buf::new(2 * WINDOW * CONTEXT),
            reader: Reader::new(),
            warm: String::new(),
        };
        // Peers learn each other's abilities from their first messages.
        pair.sample(&Transfer::new(Call::Send, 8), Metric::Time)?;
        Ok(pair)
    }

    fn sample(&mut self, transfer: &Transfer, metric: Metric) -> Result<Answer> {
        let window = self.prepare(transfer)?;
        let bytes = window.sends.len() * transfer.size.max(1);
        let rounds = ((16 << 20) / bytes).clamp(2, 128);
        let case = format!("{transfer:?}");
        if self.warm != case {
            self.check(&window)?;
            // Long enough for every ring and pool to have been round once.
            for _ in 0..rounds * 2 {
                self.round(&window, &mut Meter::Markers)?;
            }
            self.warm = case;
        }
        let mut meter = Meter::new(metric);
        for _ in 0..rounds {
            self.round(&window, &mut meter)?;
        }
        self.settle()?;
        let operations = rounds * window.sends.len();
        Ok(Answer { figure: meter.finish(operations), operations, ..Answer::default() })
    }

    fn prepare(&mut self, transfer: &Transfer) -> Result<Window> {
        let Transfer { call, size, receive, .. } = *transfer;
        let count = ((4 << 20) / size.max(1)).clamp(1, WINDOW);
        let stride = size.next_multiple_of(64);
        // Atomics keep their result and comparand behind the operands.
        let needed = count * stride + 2 * stride.min(4096);
        if self.arenas[0].buf.len() < needed {
            self.arenas =
                [self.sender.domain.register(Buf::new(needed))?, self.receiver.domain.register(Buf::new(needed))?];
        }
        let [local, far] = [0, 1].map(|side| match self.arenas[side].buf {
            buf if self.registered => buf,
            buf => buf.unregistered(),
        });
        let family = call.family();
        let send = |index: usize| {
            let context = self.contexts.addr() + index * CONTEXT;
            let mut operands = Operands::new(local.slice(index * stride, size), self.to_receiver, context);
            operands.tag = index as u64;
            operands.remote = self.arenas[1].remote().offset(index * stride);
            operands.flags = transfer.flags | FI_COMPLETION;
            if index == count - 1 {
                operands.flags &= !FI_MORE;
            }
            if matches!(family, Family::Atomic | Family::Fetch | Family::Compare) {
                let op = if family == Family::Compare { FI_CSWAP } else { FI_SUM };
                operands.atomic = Atomic { datatype: FI_UINT64, op };
                operands.result = local.slice(count * stride, size);
                operands.compare = local.slice((count + 1) * stride, size);
            }
            operands.in_pieces(transfer.pieces)
        };
        let slot = |index: usize, buf| Slot {
            buf,
            from: if receive == Receive::Directed { self.to_sender } else { FI_ADDR_UNSPEC },
            tag: index as u64,
            ignore: if receive == Receive::AnyTag { u64::MAX } else { 0 },
            context: self.contexts.addr() + (WINDOW + index) * CONTEXT,
        };
        let is_message = matches!(family, Family::Message | Family::Tagged);
        let receives = match receive {
            _ if !is_message => Vec::new(),
            Receive::MultiRecv => vec![slot(0, far.slice(0, count * size))],
            _ => (0..count).map(|index| slot(index, far.slice(index * stride, size))).collect(),
        };
        Ok(Window {
            call,
            receive,
            sends: (0..count).map(send).collect(),
            receives,
            send_entries: if call.is_inject() { 0 } else { count },
            receive_entries: if is_message || call.has_data() { count } else { 0 },
            one_sided: matches!(family, Family::Write | Family::Read)
                && matches!(call.form(), Form::Plain | Form::Vector | Form::Msg),
        })
    }

    /// Proves that the case moves its data.
    fn check(&mut self, window: &Window) -> Result<()> {
        let local = window.sends[0].buf;
        let far = self.arenas[1].buf.slice(0, local.len());
        let (source, target) = if window.call.family() == Family::Read { (far, local) } else { (local, far) };
        // Equal operands make a sum and a swap into zeroed memory both look like a copy.
        self.arenas[0].buf.fill(0);
        target.fill(0);
        source.fill(0x5a);
        self.round(window, &mut Meter::Markers)?;
        let mut patience = Patience::default();
        while !target.is_empty() && target.slice(target.len() - 1, 1).to_vec() != [0x5a] {
            self.settle()?;
            patience.spend()?;
        }
        ensure!(source.to_vec() == target.to_vec(), "the data arrived damaged");
        Ok(())
    }

    /// Finishes what no completion reports, so that it is not charged to another case.
    fn settle(&mut self) -> Result<()> {
        for _ in 0..8 {
            self.provider.run_device();
            self.reader.poll(&self.sender.tx)?;
            self.reader.poll(&self.receiver.rx)?;
        }
        Ok(())
    }

    fn round(&mut self, window: &Window, meter: &mut Meter) -> Result<()> {
        let Self { sender, receiver, reader, .. } = self;
        let (mut sends, mut receives) = (&window.sends[..], &window.receives[..]);
        let (mut send_entries, mut receive_entries) = (window.send_entries, window.receive_entries);
        let mut patience = Patience::default();
        for pass in 0.. {
            if !receives.is_empty() && (pass > 0 || window.receive != Receive::Unexpected) {
                receives =
                    &receives[meter.charge(Phase::PostReceive, || window.post_receives(receiver, receives))?..];
            }
            if !sends.is_empty() {
                let post = || post_all(sends, |operands| window.call.post(&sender.ep, operands));
                sends = &sends[meter.charge(Phase::PostSend, post)?..];
            }
            self.provider.run_device();
            let sent = meter.charge(Phase::SendCq, || reader.drain(&sender.tx, send_entries))?;
            send_entries = send_entries.saturating_sub(sent);
            if !window.one_sided || send_entries > 0 {
                let received = meter.charge(Phase::ReceiveCq, || reader.drain(&receiver.rx, receive_entries))?;
                receive_entries = receive_entries.saturating_sub(received);
            }
            if sends.is_empty() && send_entries + receive_entries == 0 {
                break;
            }
            patience.spend()?;
        }
        Ok(())
    }
}

impl Window {
    fn post_receives(&self, node: &Node, slots: &[Slot]) -> Result<usize> {
        let ep = &node.ep;
        match (self.receive, self.call.family()) {
            (Receive::MultiRecv, _) => {
                post_all(slots, |s| ep.recvmsg(&Msg::new(&Iov::from(s.buf), s.from, s.context), FI_MULTI_RECV))
            }
            (_, Family::Tagged) => post_all(slots, |s| ep.trecv(s.buf, s.from, s.tag, s.ignore, s.context)),
            _ => post_all(slots, |s| ep.recv(s.buf, s.from, s.context)),
        }
    }
}
