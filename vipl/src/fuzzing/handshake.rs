//! The handshake, against a network that alters it.

use zerocopy::IntoBytes;

use crate::connect::handshake::simulation::{Scenario, Simulation, To};
use crate::connect::key::Key;

/// A network lies between two honest ends, and does what the input says: it delivers, alters, drops,
/// repeats and reflects packets. No end may accept what the other did not send, and an end with
/// another key gets nowhere. On one host nothing is sealed, so there the parsers see what is altered.
pub fn handshake(input: &[u8]) -> usize {
    let Some((&setup, steps)) = input.split_first() else { return 0 };
    let scenario = Scenario::ALL[usize::from(setup) % Scenario::ALL.len()];
    let has_other_key = scenario != Scenario::Local && setup % 4 == 1;
    let mut ends = Simulation::new(scenario);
    if has_other_key {
        ends.server_key = Key::from_secret(b"another");
    }
    let mut next = 0;
    for &[action, which, at, bits] in steps.as_chunks().0 {
        // Most steps are honest, so that the others come at every stage.
        let (mut to, mut packet) = match action % 16 {
            0..=2 => ends.sent[usize::from(which) % ends.sent.len()],
            _ if next == ends.sent.len() => continue,
            _ => {
                next += 1;
                ends.sent[next - 1]
            }
        };
        match action % 16 {
            1 => to = if to == To::Client { To::Server } else { To::Client },
            2 | 3 => packet.as_mut_bytes()[usize::from(at)] ^= bits,
            _ => {}
        }
        // An end that has stopped goes on being fed, and must stay stopped.
        let _ = ends.give(to, &packet);
    }
    assert!(!(has_other_key && ends.is_admitted));
    usize::from(ends.is_connected[1])
}
