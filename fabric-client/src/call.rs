//! Every transmit call as a value, so that a test or a benchmark can loop over them.

use fabric_sys::*;

use crate::{Atomic, Buf, Endpoint, Iov, Msg, Remote, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Message,
    Tagged,
    Write,
    Read,
    Atomic,
    Fetch,
    Compare,
}

/// How a call takes its arguments.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Plain,
    Vector,
    /// Takes vectors and flags.
    Msg,
    Data,
    Inject,
    InjectData,
}

/// The arguments of any call. Each reads those that it has.
#[derive(Debug, Clone, Copy)]
pub struct Operands {
    pub buf: Buf,
    pub to: fi_addr_t,
    pub tag: u64,
    pub context: usize,
    pub remote: Remote,
    pub data: u64,
    pub flags: u64,
    pub atomic: Atomic,
    pub result: Buf,
    pub compare: Buf,
    vectors: [Iov; 3],
    range: [fi_rma_iov; 1],
}

impl Operands {
    pub fn new(buf: Buf, to: fi_addr_t, context: usize) -> Self {
        Self {
            buf,
            to,
            tag: 0,
            context,
            remote: Remote::default(),
            data: 0,
            flags: 0,
            atomic: Atomic { datatype: FI_UINT8, op: FI_SUM },
            result: Buf::NULL,
            compare: Buf::NULL,
            vectors: [Iov::new(&[]); 3],
            range: Default::default(),
        }
    }

    /// Cuts the buffers into vectors of `pieces`. The vector and `*msg` calls need this done last.
    pub fn in_pieces(mut self, pieces: usize) -> Self {
        let size = self.atomic.size();
        self.vectors = [self.buf, self.result, self.compare].map(|buf| {
            let edge = |index| buf.len() / size * index / pieces * size;
            let cut = (0..pieces).map(|i| buf.slice(edge(i), edge(i + 1) - edge(i)));
            Iov::elements(&cut.collect::<Vec<_>>(), size)
        });
        self.range = [self.remote.range(self.buf.len() / size)];
        self
    }

    #[inline(always)]
    fn msg(&self) -> Msg<'_> {
        Msg { data: self.data, tag: self.tag, remote: &self.range, ..Msg::new(&self.vectors[0], self.to, self.context) }
    }
}

macro_rules! calls {
    ($o:ident, $iov:ident, $result:ident, $compare:ident;
     $($call:ident: $family:ident, $form:ident = $method:ident($($argument:expr),*);)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Call {
            $($call,)*
        }

        impl Call {
            pub const ALL: &[Self] = &[$(Self::$call,)*];

            /// The C name, without `fi_`.
            pub fn name(self) -> &'static str {
                match self { $(Self::$call => stringify!($method),)* }
            }

            pub fn family(self) -> Family {
                match self { $(Self::$call => Family::$family,)* }
            }

            pub fn form(self) -> Form {
                match self { $(Self::$call => Form::$form,)* }
            }

            #[inline(always)]
            pub fn post(self, ep: &Endpoint, $o: &Operands) -> Result {
                let [$iov, $result, $compare] = &$o.vectors;
                match self { $(Self::$call => ep.$method($($argument),*),)* }
            }
        }
    };
}

calls! {
    o, iov, result, compare;
    Send: Message, Plain = send(o.buf, o.to, o.context);
    Sendv: Message, Vector = sendv(iov, o.to, o.context);
    Sendmsg: Message, Msg = sendmsg(&o.msg(), o.flags);
    Senddata: Message, Data = senddata(o.buf, o.data, o.to, o.context);
    Inject: Message, Inject = inject(o.buf, o.to);
    Injectdata: Message, InjectData = injectdata(o.buf, o.data, o.to);
    Tsend: Tagged, Plain = tsend(o.buf, o.to, o.tag, o.context);
    Tsendv: Tagged, Vector = tsendv(iov, o.to, o.tag, o.context);
    Tsendmsg: Tagged, Msg = tsendmsg(&o.msg(), o.flags);
    Tsenddata: Tagged, Data = tsenddata(o.buf, o.data, o.to, o.tag, o.context);
    Tinject: Tagged, Inject = tinject(o.buf, o.to, o.tag);
    Tinjectdata: Tagged, InjectData = tinjectdata(o.buf, o.data, o.to, o.tag);
    Write: Write, Plain = write(o.buf, o.to, o.remote, o.context);
    Writev: Write, Vector = writev(iov, o.to, o.remote, o.context);
    Writemsg: Write, Msg = writemsg(&o.msg(), o.flags);
    Writedata: Write, Data = writedata(o.buf, o.data, o.to, o.remote, o.context);
    InjectWrite: Write, Inject = inject_write(o.buf, o.to, o.remote);
    InjectWritedata: Write, InjectData = inject_writedata(o.buf, o.data, o.to, o.remote);
    Read: Read, Plain = read(o.buf, o.to, o.remote, o.context);
    Readv: Read, Vector = readv(iov, o.to, o.remote, o.context);
    Readmsg: Read, Msg = readmsg(&o.msg(), o.flags);
    Atomic: Atomic, Plain = atomic(o.atomic, o.buf, o.to, o.remote, o.context);
    Atomicv: Atomic, Vector = atomicv(o.atomic, iov, o.to, o.remote, o.context);
    Atomicmsg: Atomic, Msg = atomicmsg(o.atomic, &o.msg(), o.flags);
    InjectAtomic: Atomic, Inject = inject_atomic(o.atomic, o.buf, o.to, o.remote);
    Fetch: Fetch, Plain = fetch_atomic(o.atomic, o.buf, o.result, o.to, o.remote, o.context);
    Fetchv: Fetch, Vector = fetch_atomicv(o.atomic, iov, result, o.to, o.remote, o.context);
    Fetchmsg: Fetch, Msg = fetch_atomicmsg(o.atomic, &o.msg(), result, o.flags);
    Compare: Compare, Plain = compare_atomic(o.atomic, o.buf, o.compare, o.result, o.to, o.remote, o.context);
    Comparev: Compare, Vector = compare_atomicv(o.atomic, iov, compare, result, o.to, o.remote, o.context);
    Comparemsg: Compare, Msg = compare_atomicmsg(o.atomic, &o.msg(), compare, result, o.flags);
}

impl Call {
    pub fn of(families: &[Family]) -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|call| families.contains(&call.family()))
    }

    /// Whether the call gives no completion.
    pub fn is_inject(self) -> bool {
        matches!(self.form(), Form::Inject | Form::InjectData)
    }

    /// Whether the call always carries CQ data.
    pub fn has_data(self) -> bool {
        matches!(self.form(), Form::Data | Form::InjectData)
    }
}
