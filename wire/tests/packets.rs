//! Literal packets worked out from the protocol's tables, and seeded round trips.

use wire::*;

fn encode(header: Header<'_>, identity: Identity<'_>, payload: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0xee; header.encoded_len(identity) + payload.len()];
    header.encode(identity, payload.len(), &mut bytes).copy_from_slice(payload);
    bytes
}

#[track_caller]
fn check(header: Header<'_>, identity: Identity<'_>, payload: &[u8], hex: &str) {
    let bytes = encode(header, identity, payload);
    assert_eq!(bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), hex.replace(' ', ""));
    assert_eq!(parse(&bytes), Some(Packet { header, identity, payload }));
}

fn message(tag: Option<u64>, cq_data: Option<u64>, protocol: MessageProtocol<'_>) -> Header<'_> {
    Header::Message(Message { id: 7, tag, cq_data, protocol })
}

const NAMED: Identity<'_> = Identity::Connection(0xc1);

#[test]
fn messages_match_the_tables() {
    use MessageProtocol::*;
    let eager = Eager { receipt: None };
    check(message(None, None, eager), Identity::Anonymous, b"\x01", "40040400 07000000 01");
    let tagged = "41040e80 07000000 0900000000000000 0500000000000000 c1000000";
    check(message(Some(9), Some(5), eager), NAMED, b"", tagged);
    let first = format!("40040500 07000000 24000000 {} 00000000", "aa".repeat(32));
    check(message(None, None, eager), Identity::Address(&[0xaa; 32]), b"", &first);
    let medium = "88040c80 07000000 03000000 00000000 0001000000000000 1000000000000000 0900000000000000 c1000000";
    check(message(Some(9), None, Medium { len: 256, offset: 16, receipt: Some(3) }), NAMED, b"", medium);
    let cts = Cts { len: 256, send_id: 3, receipt: false, after_nack: true };
    check(message(None, None, cts), NAMED, b"", "440404a0 07000000 0001000000000000 03000000 20000000 c1000000");
    let read = Read { len: 256, send_id: 3, sources: &[Span::new(1, 2, 3)], runt: 0, offset: 0 };
    let span = "0100000000000000 0200000000000000 0300000000000000";
    let hex = format!("80040480 07000000 0001000000000000 03000000 01000000 c1000000 {span}");
    check(message(None, None, read), NAMED, b"", &hex);
}

#[test]
fn replies_match_the_tables() {
    let data = "04040080 02000000 0100000000000000 1000000000000000 c1000000 00000000 01";
    check(Header::Data { receive_id: 2, offset: 16 }, NAMED, b"\x01", data);
    let response = "05040080 c1000000 02000000 03000000 0100000000000000 01";
    check(Header::ReadResponse { receive_id: 2, send_id: 3 }, NAMED, b"\x01", response);
    let cts = Control::ClearToSend { send_id: 3, receive_id: 2, window: 256, for_read: true };
    check(Header::Control(cts), NAMED, b"", "03048080 c1000000 03000000 02000000 0001000000000000");
    let handshake = Control::Handshake(Handshake { features: Features::RUNT, device_version: 0xefa2 });
    let hex = "09040280 04000000 1000000000000000 c1000000 00000000 a2ef0000 00000000";
    check(Header::Control(handshake), NAMED, b"", hex);
}

/// Random bytes behind a plausible base header, so that every type and flag is reached.
fn random_packet(random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = vec![random.u8(..150), 4, random.u8(..), random.u8(..)];
    for _ in 0..random.usize(..80) {
        let word = if random.u8(..8) == 0 { random.u32(..) } else { [0, 1, 2, 4, 36][random.usize(..5)] };
        bytes.extend(word.to_le_bytes());
    }
    bytes.truncate(bytes.len() - random.usize(..4));
    bytes
}

#[test]
fn whatever_parses_survives_a_round_trip() {
    let mut random = fastrand::Rng::with_seed(4);
    let mut kinds = std::collections::BTreeSet::new();
    for _ in 0..300_000 {
        let bytes = random_packet(&mut random);
        let eager = parse_eager(&bytes);
        let Some(packet) = parse(&bytes) else {
            assert_eq!(eager, None);
            continue;
        };
        assert_eq!(sender(&bytes).map(|sender| sender.connection_id), packet.identity.connection_id());
        if let Some(Eager { id, tag, cq_data, payload, .. }) = eager {
            let protocol = MessageProtocol::Eager { receipt: None };
            assert_eq!(
                (packet.header, packet.payload),
                (Header::Message(Message { id, tag, cq_data, protocol }), payload)
            );
        }
        if matches!(
            packet.header,
            Header::Message(Message { protocol: MessageProtocol::Read { runt: 0, offset: 1.., .. }, .. })
        ) {
            continue; // An empty runt is written as a plain long read, which has no offset.
        }
        assert!(packet.header.encoded_len(packet.identity) <= MAX_HEADER_LEN);
        assert_eq!(parse(&encode(packet.header, packet.identity, packet.payload)), Some(packet));
        kinds.insert(bytes[0]);
    }
    assert_eq!(kinds.len(), 36, "{kinds:?}");
}
