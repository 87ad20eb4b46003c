//! The fuzz targets' properties, on seeded random input.

use fastrand::Rng;

const INPUTS: usize = 3000;

pub fn hold(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let properties = [
        ("handshake", vipl::fuzzing::handshake as fn(&[u8]) -> usize, 80),
        ("frames", vipl::fuzzing::frames, 400),
        ("sealed", vipl::fuzzing::sealed, 80),
        ("ring", vipl::fuzzing::ring, 800),
    ];
    for (name, property, longest) in properties {
        let input = |_| vipl_tests::pattern(rng.u64(..), rng.usize(..longest));
        let deep = (0..INPUTS).map(input).filter(|input| property(input) != 0).count();
        println!("{name}: {deep} of {INPUTS} inputs got something through");
        assert!(deep > INPUTS / 20, "{name} no longer gets past its first checks");
    }
}
