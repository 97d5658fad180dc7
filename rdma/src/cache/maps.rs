//! The process's mappings, from `/proc/self/maps`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

/// The span of the whole mappings that hold `range`, if they are all private and anonymous.
pub(super) fn anonymous_span(range: &Range<usize>) -> Option<Range<usize>> {
    span_in(BufReader::new(File::open("/proc/self/maps").ok()?), range)
}

fn span_in(maps: impl BufRead, range: &Range<usize>) -> Option<Range<usize>> {
    let (mut start, mut covered) = (None, range.start);
    for line in maps.split(b'\n') {
        let (mapping, anonymous) = parse(&String::from_utf8_lossy(&line.ok()?))?;
        if mapping.end <= covered {
            continue;
        }
        if mapping.start > covered || !anonymous {
            return None;
        }
        let start = *start.get_or_insert(mapping.start);
        covered = mapping.end;
        if covered >= range.end {
            return Some(start..covered);
        }
    }
    None
}

/// Reads `start-end permissions offset device inode`.
fn parse(line: &str) -> Option<(Range<usize>, bool)> {
    let mut fields = line.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let address = |text| usize::from_str_radix(text, 16).ok();
    let anonymous = fields.next()?.ends_with('p') && fields.nth(2)? == "0";
    Some((address(start)?..address(end)?, anonymous))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unbroken_anonymous_memory_has_a_span() {
        let maps = "1000-3000 rw-p 00000000 08:01 77     /usr/bin/a program\n\
                    3000-5000 rw-p 00000000 00:00 0      [heap]\n\
                    5000-6000 r--p 00000000 00:00 0 \n\
                    8000-9000 rw-p 00000000 00:00 0 \n\
                    9000-a000 rw-s 00000000 00:01 0      /SYSV00000000 (deleted)\n";
        let span = |range| span_in(maps.as_bytes(), &range);
        assert_eq!(span(0x4000..0x4001), Some(0x3000..0x5000));
        assert_eq!(span(0x4fff..0x6000), Some(0x3000..0x6000));
        for range in [0x2fff..0x4000, 0x5000..0x8001, 0x8000..0x9001, 0xb000..0xc000] {
            assert_eq!(span(range), None);
        }
    }
}
