//! The cipher state of the Noise Protocol Framework (revision 34, sections 5.1 and 12.4), on ring's
//! AES-256-GCM. snow has one too, but it copies each message and never wipes its key.

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

use crate::os::wiped::{Wiped, wiping_stack};

pub(crate) const KEY_LEN: usize = 32;
pub(crate) const TAG_LEN: usize = 16;

pub(crate) type Tag = [u8; TAG_LEN];

/// Both ends renew a key after this many messages, which is at most 1 GiB. TLS 1.3 allows AES-GCM
/// 256 times as many messages of the same size.
pub(crate) const REKEY_EVERY: u64 = 1 << 16;

/// The stack that ring uses to expand a key. Wiping much more could overflow a program's thread.
const REKEY_STACK: usize = 8 << 10;

/// A key of Noise's `AESGCM`. No nonce may be sealed twice.
pub(crate) struct AesKey(Wiped<LessSafeKey>);

impl AesKey {
    pub(crate) fn new(key: &[u8; KEY_LEN]) -> Self {
        Self(Wiped::new(expand(key)))
    }

    /// Overwrites the key in place, and allocates nothing.
    pub(crate) fn set(&mut self, key: &[u8; KEY_LEN]) {
        *self.0 = expand(key);
    }

    pub(crate) fn seal(&self, nonce: u64, associated: &[u8], bytes: &mut [u8]) -> Tag {
        let tag = self.0.seal_in_place_separate_tag(encode(nonce), Aad::from(associated), bytes);
        tag.expect("a message is under 64 GiB").as_ref().try_into().expect("a tag has 16 bytes")
    }

    /// Says whether the tag is right. If it is not, `bytes` are of no use.
    #[must_use]
    pub(crate) fn open(&self, nonce: u64, associated: &[u8], bytes: &mut [u8], tag: Tag) -> bool {
        let associated = Aad::from(associated);
        self.0.open_in_place_separate_tag(encode(nonce), associated, tag.into(), bytes, 0..).is_ok()
    }
}

fn expand(key: &[u8; KEY_LEN]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("AES-256 takes 32 bytes"))
}

fn encode(nonce: u64) -> Nonce {
    let mut bytes = [0; 12];
    bytes[4..].copy_from_slice(&nonce.to_be_bytes());
    Nonce::assume_unique_for_key(bytes)
}

/// One direction of a connection. Each message takes the next nonce, so one that is dropped,
/// repeated or out of order does not open.
pub(crate) struct Cipher {
    key: AesKey,
    nonce: u64,
}

/// Both directions of a connection.
pub(crate) struct Ciphers {
    pub(crate) outbound: Cipher,
    pub(crate) inbound: Cipher,
}

impl Cipher {
    pub(crate) fn new(key: &[u8; KEY_LEN]) -> Self {
        Self { key: AesKey::new(key), nonce: 0 }
    }

    pub(crate) fn seal(&mut self, bytes: &mut [u8]) -> Tag {
        let tag = self.key.seal(self.nonce, &[], bytes);
        self.count_message();
        tag
    }

    /// Says whether the message is the peer's next. If it is not, the connection must end.
    #[must_use]
    pub(crate) fn open(&mut self, bytes: &mut [u8], tag: Tag) -> bool {
        let is_genuine = self.key.open(self.nonce, &[], bytes, tag);
        self.count_message();
        is_genuine
    }

    fn count_message(&mut self) {
        self.nonce += 1;
        if self.nonce.is_multiple_of(REKEY_EVERY) {
            self.rekey();
        }
    }

    /// Noise's `REKEY`, which has the last nonce to itself.
    #[cold]
    fn rekey(&mut self) {
        wiping_stack::<REKEY_STACK, _>(|| {
            let mut key = [0; KEY_LEN];
            self.key.seal(u64::MAX, &[], &mut key);
            self.key.set(&key);
        });
    }
}
