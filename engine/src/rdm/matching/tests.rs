//! Both queues against a list that is searched from its start.

use shim::{Buffer, Context};

use super::*;

fn envelope(random: &mut fastrand::Rng) -> Envelope {
    Envelope { tag: random.u64(..24) << (8 * random.u64(..2)), source: [0, 1, 2, UNKNOWN_SOURCE][random.usize(..4)] }
}

fn pattern(random: &mut fastrand::Rng) -> Pattern {
    let ignore = [1, 0x300, 0xff0, u64::MAX].get(random.usize(..40)).copied().unwrap_or(0);
    Pattern { tag: envelope(random).tag, ignore, source: [0, 1, 2, ANY_SOURCE][random.usize(..4)] }
}

#[test]
fn the_oldest_matching_receive_is_taken() {
    for seed in 0..200 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let (mut queue, mut model) = (PostedQueue::default(), Vec::new());
        for number in 0..1000 {
            if random.u8(..3) == 0 {
                let (pattern, context) = (pattern(random), Context(number));
                queue.push(Posted { pattern, context, buffer: Buffer::EMPTY, wanted: true, rest: None });
                model.push((pattern, context));
            } else if random.u8(..20) == 0 {
                let context = Context(random.usize(..=number));
                let expected = model.iter().position(|entry| entry.1 == context).map(|index| model.remove(index).1);
                assert_eq!(queue.withdraw(|posted| posted.context == context).map(|posted| posted.context), expected);
            } else {
                let envelope = envelope(random);
                let expected =
                    model.iter().position(|entry| entry.0.matches(envelope)).map(|index| model.remove(index).1);
                assert_eq!(queue.take(envelope, 0).map(|matched| matched.context), expected, "seed {seed}");
            }
        }
    }
}

#[test]
fn the_oldest_matching_message_is_found() {
    for seed in 0..200 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let (mut queue, mut model) = (UnexpectedQueue::default(), Vec::new());
        for number in 0..1000 {
            if random.u8(..3) == 0 {
                model.push((envelope(random), number));
                queue.push(model[model.len() - 1].0, number);
            } else {
                let (pattern, remove) = (pattern(random), random.u8(..4) != 0);
                let index = model.iter().position(|entry| pattern.matches(entry.0));
                let expected = index.map(|index| if remove { model.remove(index).1 } else { model[index].1 });
                assert_eq!(queue.find(&pattern, remove), expected, "seed {seed}");
            }
        }
    }
}
