//! Trapped doorbells.
//!
//! An EFA doorbell is a store to memory. Its page is mapped from past the end of the context's
//! file, so the store raises SIGBUS, and the card runs at once on the thread that rang.

use libc::ucontext_t;
use rustix::param::page_size;

/// The file offset of the first trapped page: further than any context's file grows.
const FIRST_KEY: u64 = 1 << 52;

#[derive(Clone, Copy, PartialEq)]
pub enum Doorbell {
    Send { qp: u32 },
    Completion { cq: u32 },
}

impl Doorbell {
    /// The offset at which libefa is to map this doorbell.
    pub fn key(self) -> u64 {
        let page = match self {
            Self::Send { qp } => qp * 2,
            Self::Completion { cq } => cq * 2 + 1,
        };
        FIRST_KEY + u64::from(page) * page_size() as u64
    }

    /// The doorbell that is mapped at `address`, and the inode of its context's file.
    pub fn at(address: usize) -> Option<(u64, Self)> {
        let maps = std::fs::read("/proc/self/maps").ok()?;
        let hex = |text| u64::from_str_radix(text, 16).ok();
        String::from_utf8_lossy(&maps).lines().find_map(|line| {
            let mut fields = line.split_ascii_whitespace();
            let (start, end) = fields.next()?.split_once('-')?;
            let inside = (address as u64).checked_sub(hex(start)?).filter(|_| Some(address as u64) < hex(end))?;
            let key = hex(fields.nth(1)?)? + inside;
            let page = u32::try_from(key.checked_sub(FIRST_KEY)? / page_size() as u64).ok()?;
            let doorbell = if page % 2 == 0 { Self::Send { qp: page / 2 } } else { Self::Completion { cq: page / 2 } };
            Some((fields.nth(1)?.parse().ok()?, doorbell))
        })
    }
}

/// Steps over the 32-bit store that faulted and returns its value; None for any other instruction.
///
/// # Safety
/// `frame` is the context of a fault, so its program counter points at a whole instruction.
#[cfg(target_arch = "x86_64")]
pub unsafe fn skip_store(frame: &mut ucontext_t) -> Option<u32> {
    use libc::*;
    const REGISTERS: [c_int; 16] = [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9, REG_R10, REG_R11,
        REG_R12, REG_R13, REG_R14, REG_R15,
    ];
    let registers = &mut frame.uc_mcontext.gregs;
    let mut next = registers[REG_RIP as usize] as *const u8;
    // SAFETY: decoding stops at the end of the instruction, or earlier.
    let mut byte = || unsafe {
        next = next.add(1);
        next.sub(1).read()
    };
    let (rex, opcode) = match byte() {
        rex @ 0x40..=0x47 => (rex, byte()),
        opcode => (0, opcode),
    };
    let immediate = match opcode {
        0x89 => false,
        0xc7 => true,
        _ => return None,
    };
    let operands = byte();
    let base = if operands & 7 == 4 { byte() & 7 } else { operands & 7 };
    let displacement = match (operands >> 6, base) {
        (0, 5) | (2, _) => 4,
        (1, _) => 1,
        _ => 0,
    };
    for _ in 0..displacement {
        byte();
    }
    let value = if immediate {
        u32::from_le_bytes(std::array::from_fn(|_| byte()))
    } else {
        registers[REGISTERS[usize::from((operands >> 3 & 7) | (rex & 4) << 1)] as usize] as u32
    };
    registers[REG_RIP as usize] = next as i64;
    Some(value)
}

/// Steps over the 32-bit store that faulted and returns its value; None for any other instruction.
///
/// # Safety
/// `frame` is the context of a fault, so its program counter points at a whole instruction.
#[cfg(target_arch = "aarch64")]
pub unsafe fn skip_store(frame: &mut ucontext_t) -> Option<u32> {
    /// Mask and pattern of STR (immediate), STUR, STR (register) and STLR.
    const STORES: [(u32, u32); 4] = [
        (0xffc0_0000, 0xb900_0000),
        (0xffe0_0c00, 0xb800_0000),
        (0xffe0_0c00, 0xb820_0800),
        (0xffff_fc00, 0x889f_fc00),
    ];
    let machine = &mut frame.uc_mcontext;
    // SAFETY: the caller's promise.
    let instruction = unsafe { (machine.pc as *const u32).read() };
    STORES.iter().find(|(mask, pattern)| instruction & mask == *pattern)?;
    machine.pc += 4;
    // Register 31 is the zero register.
    Some(machine.regs.get(instruction as usize & 31).map_or(0, |&value| value as u32))
}
