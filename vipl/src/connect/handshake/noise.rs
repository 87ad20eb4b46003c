//! Runs `Noise_NNpsk0_25519_AESGCM_SHA256` with snow, on ring's primitives.
//!
//! Each end sends a fresh X25519 key, under a tag that only a holder of the shared key can make.
//! The session keys depend on both fresh keys, so a key file that leaks later opens no recording.

use std::io;

use ring::agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral};
use ring::digest::{self, SHA256};
use ring::rand::SystemRandom;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, RingResolver};
use snow::types::{Dh, Hash, Random};
use snow::{Builder, HandshakeState};

use crate::connect::key::Key;
use crate::os::sync::Lock;
use crate::os::wiped::{Wiped, wiping_stack};
use crate::transport::cipher::{AesKey, Cipher, Ciphers, KEY_LEN, TAG_LEN};
use crate::transport::setup::Role;

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const X25519_LEN: usize = 32;

/// More stack than any step of the handshake uses. They run on the progress thread.
const STEP_STACK: usize = 32 << 10;

/// Either of the two handshake messages: a public key, and the tag of an empty payload.
pub(super) type NoiseMessage = [u8; X25519_LEN + TAG_LEN];

/// The requester writes and then reads, and the acceptor reads and then writes.
pub(super) struct NoiseHandshake(Wiped<HandshakeState>);

impl NoiseHandshake {
    /// The handshake fails unless both ends have the same key and the same prologue.
    pub(super) fn new(role: Role, key: &Key, prologue: &[u8]) -> Self {
        let state = build(role, key, prologue, Primitives);
        Self(Wiped::new(state.expect("snow knows the protocol, and has all its primitives")))
    }

    /// Fails if the system gives no random bytes, or if the peer's public key is degenerate.
    pub(super) fn write(&mut self) -> io::Result<NoiseMessage> {
        let mut message = [0; size_of::<NoiseMessage>()];
        match wiping_stack::<STEP_STACK, _>(|| self.0.write_message(&[], &mut message)) {
            Ok(_) => Ok(message),
            Err(error) => Err(io::Error::other(error.to_string())),
        }
    }

    /// Says whether the message is from a holder of the key.
    #[must_use]
    pub(super) fn read(&mut self, message: &NoiseMessage) -> bool {
        wiping_stack::<STEP_STACK, _>(|| self.0.read_message(message, &mut []).is_ok())
    }

    /// For a handshake that has written and read.
    pub(super) fn into_ciphers(mut self) -> Ciphers {
        let (from_requester, from_acceptor) = wiping_stack::<STEP_STACK, _>(|| {
            let (first, second) = self.0.dangerously_get_raw_split();
            (Cipher::new(&first), Cipher::new(&second))
        });
        if self.0.is_initiator() {
            Ciphers { outbound: from_requester, inbound: from_acceptor }
        } else {
            Ciphers { outbound: from_acceptor, inbound: from_requester }
        }
    }
}

fn build(
    role: Role,
    key: &Key,
    prologue: &[u8],
    primitives: impl CryptoResolver + Send + 'static,
) -> Result<HandshakeState, snow::Error> {
    let preshared = key.preshared();
    let builder = Builder::with_resolver(PROTOCOL.parse()?, Box::new(primitives))
        .psk(0, &preshared)?
        .prologue(prologue)?;
    match role {
        Role::Requester => builder.build_initiator(),
        Role::Acceptor => builder.build_responder(),
    }
}

/// snow's own resolver for ring has no X25519, and leaves its keys and hashes in freed memory.
struct Primitives;

impl CryptoResolver for Primitives {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        RingResolver.resolve_rng()
    }

    fn resolve_dh(&self, _: &DHChoice) -> Option<Box<dyn Dh>> {
        Some(Box::new(EphemeralKey {
            private: Lock::new(Wiped::new(None)),
            public: [0; X25519_LEN],
        }))
    }

    fn resolve_hash(&self, _: &HashChoice) -> Option<Box<dyn Hash>> {
        Some(Box::new(Wiped::new(digest::Context::new(&SHA256))))
    }

    fn resolve_cipher(&self, _: &CipherChoice) -> Option<Box<dyn snow::types::Cipher>> {
        Some(Box::new(AesKey::new(&[0; KEY_LEN])))
    }
}

/// ring's private keys are made at random, never shown, and used once. That is all that NN needs.
struct EphemeralKey {
    private: Lock<Wiped<Option<EphemeralPrivateKey>>>,
    public: [u8; X25519_LEN],
}

impl Dh for EphemeralKey {
    fn name(&self) -> &'static str {
        "25519"
    }

    fn pub_len(&self) -> usize {
        X25519_LEN
    }

    fn priv_len(&self) -> usize {
        X25519_LEN
    }

    fn set(&mut self, _: &[u8]) {
        unreachable!("the NN pattern has no static keys")
    }

    fn generate(&mut self, _: &mut dyn Random) -> Result<(), snow::Error> {
        let private = EphemeralPrivateKey::generate(&X25519, &SystemRandom::new());
        let private = private.or(Err(snow::Error::Rng))?;
        let public = private.compute_public_key().or(Err(snow::Error::Dh))?;
        self.public.copy_from_slice(public.as_ref());
        **self.private.lock() = Some(private);
        Ok(())
    }

    fn pubkey(&self) -> &[u8] {
        &self.public
    }

    fn privkey(&self) -> &[u8] {
        unreachable!("the NN pattern has no static keys")
    }

    fn dh(&self, peer: &[u8], out: &mut [u8]) -> Result<(), snow::Error> {
        let private = self.private.lock().take().ok_or(snow::Error::Dh)?;
        let peer = UnparsedPublicKey::new(&X25519, &peer[..X25519_LEN]);
        agree_ephemeral(private, &peer, |secret| out[..X25519_LEN].copy_from_slice(secret))
            .or(Err(snow::Error::Dh))
    }
}

impl Hash for Wiped<digest::Context> {
    fn name(&self) -> &'static str {
        "SHA256"
    }

    fn block_len(&self) -> usize {
        SHA256.block_len()
    }

    fn hash_len(&self) -> usize {
        SHA256.output_len()
    }

    fn reset(&mut self) {
        **self = digest::Context::new(&SHA256);
    }

    fn input(&mut self, bytes: &[u8]) {
        self.update(bytes);
    }

    fn result(&mut self, out: &mut [u8]) {
        out[..SHA256.output_len()].copy_from_slice(self.clone().finish().as_ref());
    }
}

impl snow::types::Cipher for AesKey {
    fn name(&self) -> &'static str {
        "AESGCM"
    }

    fn set(&mut self, key: &[u8; KEY_LEN]) {
        AesKey::set(self, key);
    }

    fn encrypt(&self, nonce: u64, associated: &[u8], plaintext: &[u8], out: &mut [u8]) -> usize {
        let (bytes, tag) = out[..plaintext.len() + TAG_LEN].split_at_mut(plaintext.len());
        bytes.copy_from_slice(plaintext);
        tag.copy_from_slice(&self.seal(nonce, associated, bytes));
        plaintext.len() + TAG_LEN
    }

    fn decrypt(
        &self,
        nonce: u64,
        associated: &[u8],
        message: &[u8],
        out: &mut [u8],
    ) -> Result<usize, snow::Error> {
        let (sealed, tag) = message.split_last_chunk().ok_or(snow::Error::Decrypt)?;
        let bytes = out.get_mut(..sealed.len()).ok_or(snow::Error::Decrypt)?;
        bytes.copy_from_slice(sealed);
        if self.open(nonce, associated, bytes, *tag) {
            Ok(sealed.len())
        } else {
            Err(snow::Error::Decrypt)
        }
    }
}

#[cfg(test)]
mod tests {
    use snow::resolvers::FallbackResolver;

    use super::*;
    use crate::transport::cipher::REKEY_EVERY;

    /// The other end has snow's own cipher and transport state, so our messages are Noise's.
    #[test]
    fn snow_reads_and_writes_our_messages_across_two_rekeys() {
        let key = Key::from_secret(b"key");
        let stock = FallbackResolver::new(Box::new(RingResolver), Box::new(Primitives));
        let mut theirs = build(Role::Acceptor, &key, b"prologue", stock).unwrap();
        let mut ours = NoiseHandshake::new(Role::Requester, &key, b"prologue");
        theirs.read_message(&ours.write().unwrap(), &mut []).unwrap();
        let mut reply = [0; size_of::<NoiseMessage>()];
        theirs.write_message(&[], &mut reply).unwrap();
        assert!(ours.read(&reply));

        let (mut ours, mut theirs) = (ours.into_ciphers(), theirs.into_transport_mode().unwrap());
        let mut buffer = [0; 8 + TAG_LEN];
        for number in 1..=2 * REKEY_EVERY + 1 {
            let mut bytes = number.to_le_bytes();
            let tag = ours.outbound.seal(&mut bytes);
            theirs.read_message(&[&bytes[..], &tag].concat(), &mut buffer).unwrap();
            assert_eq!(buffer[..8], number.to_le_bytes());

            theirs.write_message(&number.to_be_bytes(), &mut buffer).unwrap();
            let (bytes, tag) = buffer.split_last_chunk_mut().unwrap();
            assert!(ours.inbound.open(bytes, *tag));
            assert_eq!(bytes, number.to_be_bytes());
            if number.is_multiple_of(REKEY_EVERY) {
                theirs.rekey_incoming();
                theirs.rekey_outgoing();
            }
        }
    }
}
