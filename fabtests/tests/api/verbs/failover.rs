//! Moving to the backup device.

use super::stream::*;
use super::{logged, set, strike};
use crate::harness::*;

scenarios! { [rc_backup]:
    traffic_follows_the_port_that_is_up,
    a_silent_path_is_left,
    a_dead_device_is_left,
    a_backup_that_does_not_exist_is_refused,
}

fn traffic_follows_the_port_that_is_up() {
    let streams = streams(stream_peer(), stream_peer());
    assert_eq!(streams[0].from.info.domain().mr_key_size, 8);
    for (down, up) in [(0, 1), (1, 0)] {
        strike(&format!("port-up,device={up}"));
        inject_fault(&format!("port-down,device={down},at=7"));
        (0..3).for_each(|_| both_ways(&streams));
        assert!(logged(&format!("is back, on rxe{up}")) >= 2);
    }
    assert_all_quiet(&streams);
}

/// No port event tells of a fault inside the network.
fn a_silent_path_is_left() {
    let streams = streams(stream_peer(), stream_peer());
    inject_fault("drop,device=0,every=1");
    inject_fault("after,device=0,at=5");
    (0..2).for_each(|_| both_ways(&streams));
    assert!(logged("is back, on rxe1") >= 2);
    assert_all_quiet(&streams);
}

fn a_dead_device_is_left() {
    let streams = streams(stream_peer(), stream_peer());
    inject_fault("fatal,device=0,at=6");
    (0..2).for_each(|_| both_ways(&streams));
    assert!(logged("rxe0 is beyond use") > 0);
    // New memory is registered with the device that is left.
    Stream::new(&streams[0].from, &streams[0].to).round();
    assert_all_quiet(&streams);
}

fn a_backup_that_does_not_exist_is_refused() {
    set("FI_VERBS_BACKUP_DEVICE", "rxe7");
    assert_eq!(refusal(Node::open(&find(&hints(0)), &Setup::default())), FI_EINVAL);
    assert_eq!(logged("FI_VERBS_BACKUP_DEVICE names rxe7"), 1);
}
