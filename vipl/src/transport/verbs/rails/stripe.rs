//! Direct transfers over several rails, each with a part on every rail.
//!
//! If any part fails, the link repeats the whole through the stream. So that this is harmless,
//! nothing that goes directly shows the target that a transfer has ended: a write's last word and a
//! send's completion come by the stream, which delivers exactly once. Atomics never come here.
//!
//! A receive is posted before the length of its message is known. It is cut like the sender's latest
//! message, and its last part takes all that is left.

use std::collections::VecDeque;
use std::time::Instant;

use super::device_io::DeviceIo;
use super::notice::{Answer, Notice, PostedPart, RailQuestion, Share};
use crate::os::span::Span;
use crate::transport::direct::{
    Backlog, Direct, Grant, LARGE_TRANSFER, Opcode, Outcome, Protection, Question, Transfer,
};
use crate::transport::verbs::address::PairName;
use crate::transport::verbs::initiator::{Permission, PostedReceive};
use crate::transport::verbs::rail::Rail;
use crate::transport::verbs::rails::{RailId, Rails};
use crate::via::region::MemHandle;

/// mlx5 and hns put a very short send into its completion. Their libraries then copy it to the receive's
/// address, which is the device's and not the program's. So a message with a shorter part is copied.
const SHORTEST_SEND: usize = 1 << 10;

#[derive(Clone, Copy)]
struct Part {
    rail: RailId,
    offset: usize,
    len: usize,
}

/// A transfer of which the link has not heard the outcome.
struct UnderWay {
    unfinished: Vec<Part>,
    is_read: bool,
    began: Instant,
    has_failed: bool,
}

#[derive(Default)]
pub(super) struct Stripe {
    /// They go before the link's next record.
    pub(super) notices: VecDeque<Notice>,
    protection: Option<Protection>,

    under_way: VecDeque<UnderWay>,
    /// The peer may not have read a fence yet, and no transfer may pass one.
    awaits_fence: bool,
    /// The answer to our last question then does not show that every fence has been read.
    has_fence_after_question: bool,
    /// They have come ahead of the `KEY` that they belong to.
    answers: Vec<Answer>,

    /// They have come ahead of the `ASK` that they belong to.
    questions: Vec<RailQuestion>,
    /// How the peer wants receives to be cut, and the newest message for which one has been.
    shares: Vec<Share>,
    newest_message: u64,
}

/// Calls `work` with one part as a transfer of its own.
fn with_part<T>(whole: &Transfer<'_>, part: Part, work: impl FnOnce(&Transfer<'_>) -> T) -> T {
    let (mut local, mut regions) = (Vec::new(), Vec::new());
    let (mut skip, mut left) = (part.offset, part.len);
    for (span, &region) in whole.local.iter().zip(whole.local_regions) {
        let piece = span.skip(skip.min(span.len)).take(left);
        (skip, left) = (skip.saturating_sub(span.len), left - piece.len);
        if piece.len != 0 {
            local.push(piece);
            regions.push(region);
        }
    }
    let remote = whole.remote.skip(part.offset).take(part.len);
    work(&Transfer { remote, local: &local, local_regions: &regions, ..*whole })
}

/// Cuts `len` bytes by the rails' rates. The longest part comes last.
fn plan(rails: &mut Rails<DeviceIo>, among: &[RailId], len: usize) -> Vec<Part> {
    let lengths = among.iter().zip(rails.split(len, among)).filter(|&(_, len)| len != 0);
    let mut parts: Vec<_> = lengths.map(|(&rail, len)| Part { rail, offset: 0, len }).collect();
    parts.sort_by_key(|part| part.len);
    for index in 1..parts.len() {
        parts[index].offset = parts[index - 1].offset + parts[index - 1].len;
    }
    parts
}

impl Stripe {
    pub(super) fn is_under_way(&self) -> bool {
        !self.under_way.is_empty()
    }

    /// Whether a part is under way on a rail that has been given up.
    pub(super) fn has_lost_rail(&self, rails: &mut Rails<DeviceIo>) -> bool {
        let mut parts = self.under_way.iter().flat_map(|transfer| &transfer.unfinished);
        parts.any(|part| rails.get(part.rail).is_none())
    }

    pub(super) fn set_protection(
        &mut self,
        rails: &mut Rails<DeviceIo>,
        protection: Option<Protection>,
    ) {
        if std::mem::replace(&mut self.protection, protection) != protection {
            for rail in rails.all() {
                rail.set_protection(protection);
            }
        }
    }

    /// The rail may have come up since the protection was set.
    fn rail<'a>(&self, rails: &'a mut Rails<DeviceIo>, id: RailId) -> Option<&'a mut Rail> {
        let rail = &mut rails.get(id)?.rail;
        rail.set_protection(self.protection);
        Some(rail)
    }

    pub(super) fn on_notice(&mut self, rails: &mut Rails<DeviceIo>, notice: Notice) {
        match notice {
            Notice::Mark(rail) => {
                if let Some(active) = rails.get(rail) {
                    let received = std::mem::take(&mut active.rail.target.bytes_received);
                    rails.count(rail, 0, received);
                }
            }
            Notice::Fence(rail) => {
                if let Some(active) = rails.get(rail) {
                    active.rail.close_target();
                }
            }
            Notice::Questions(questions) => self.questions = questions,
            Notice::Answers(answers) => self.answers = answers,
            Notice::Shares(shares) => self.shares = shares,
            Notice::Posted(parts) => {
                for part in parts {
                    let [offset, len] = [part.offset, part.len].map(|it| it.get() as usize);
                    let receive = PostedReceive { message: part.message.get(), offset, len };
                    if let Some(active) = rails.get(part.rail) {
                        active.rail.initiator.learn_receive(PairName(part.pair.get()), receive);
                    }
                }
            }
        }
    }
}

/// The initiator.
impl Stripe {
    /// # Safety
    /// As for `DirectAccess::start`.
    pub(super) unsafe fn start(
        &mut self,
        rails: &mut Rails<DeviceIo>,
        transfer: &Transfer<'_>,
    ) -> Direct {
        let remote = transfer.remote;
        // For less, the round trips cost more than the stream's copies.
        if remote.len < LARGE_TRANSFER || remote.address.checked_add(remote.len).is_none() {
            return Direct::No;
        }
        let mut able = rails.working();
        able.retain(|&id| self.rail(rails, id).is_some_and(|rail| rail.can_make(transfer)));
        if let Opcode::Send { message, .. } = transfer.opcode {
            for rail in rails.all() {
                rail.initiator.skip_receives_before(message);
            }
        }
        if self.under_way.iter().any(|transfer| transfer.has_failed)
            || able.iter().any(|&id| rails.get(id).is_some_and(|it| it.rail.initiator.is_busy()))
        {
            return Direct::Busy;
        }
        let parts = match transfer.opcode {
            _ if able.is_empty() => Err(Direct::No),
            Opcode::Send { message, is_offered, .. } => {
                self.plan_send(rails, &able, transfer, message, is_offered)
            }
            _ => self.plan_rdma(rails, &able, transfer),
        };
        let mut unfinished = match parts {
            Ok(parts) => parts,
            Err(instead) => return instead,
        };
        let (began, planned) = (Instant::now(), unfinished.len());
        let mut refusal = Direct::No;
        for index in 0..planned {
            let rail = self.rail(rails, unfinished[index].rail).expect("the rail is working");
            // SAFETY: as the caller promises.
            refusal =
                with_part(transfer, unfinished[index], |part| unsafe { start_part(rail, part) });
            if refusal != Direct::Started {
                unfinished.truncate(index);
                break;
            }
        }
        if unfinished.is_empty() {
            return refusal;
        }
        let (is_read, has_failed) = (transfer.opcode == Opcode::Read, unfinished.len() != planned);
        self.under_way.push_back(UnderWay { unfinished, is_read, began, has_failed });
        if transfer.opcode == Opcode::Write { Direct::BodyStarted } else { Direct::Started }
    }

    /// Asks about those rails, if that can still help. Any answer also shows that all before the
    /// question has been read, which is worth asking for if the transfer `is_held_up`.
    fn ask(
        &mut self,
        rails: &mut Rails<DeviceIo>,
        unasked: &[RailId],
        transfer: &Transfer<'_>,
        is_held_up: bool,
    ) -> Result<(), Direct> {
        let is_held_up = is_held_up || self.awaits_fence;
        match transfer.question {
            _ if unasked.is_empty() && !is_held_up => return Ok(()),
            Question::Answered => return if is_held_up { Err(Direct::No) } else { Ok(()) },
            Question::NotNow => return Err(Direct::Busy),
            Question::Allowed => {}
        }
        let question = |&id: &RailId| {
            let pair = self.rail(rails, id)?.question(transfer)?;
            Some(RailQuestion { rail: id, pair: pair.0.into() })
        };
        let questions: Vec<_> = unasked.iter().filter_map(question).collect();
        if questions.is_empty() && !is_held_up {
            return Ok(());
        }
        // The link comes back for as long as the stream has no room.
        self.notices.retain(|notice| !matches!(notice, Notice::Questions(_)));
        self.notices.push_back(Notice::Questions(questions));
        self.has_fence_after_question = false;
        Err(Direct::Ask(0))
    }

    /// The parts in which the peer has posted the receive.
    fn plan_send(
        &mut self,
        rails: &mut Rails<DeviceIo>,
        able: &[RailId],
        transfer: &Transfer<'_>,
        message: u64,
        is_offered: bool,
    ) -> Result<Vec<Part>, Direct> {
        let len = transfer.remote.len;
        let (mut unasked, mut parts) = (Vec::new(), Vec::new());
        for &rail in able {
            let initiator = &rails.get(rail).expect("the rail is working").rail.initiator;
            if !initiator.is_connected() {
                unasked.push(rail);
            } else if let Some(PostedReceive { offset, len: room, .. }) =
                initiator.receive_for(message)
                && offset < len
            {
                parts.push(Part { rail, offset, len: room.min(len - offset) });
            }
        }
        let asked = self.ask(
            rails,
            &unasked,
            transfer,
            !is_offered || transfer.backlog == Backlog::Blocking,
        );
        if asked != Err(Direct::Busy) {
            let share = |part: Part| Share { rail: part.rail, len: (part.len as u32).into() };
            let shares = plan(rails, able, len).into_iter().map(share).collect();
            self.notices.retain(|notice| !matches!(notice, Notice::Shares(_)));
            self.notices.push_back(Notice::Shares(shares));
        }
        asked?;
        parts.sort_by_key(|part| part.offset);
        let mut covered = 0;
        for part in &parts {
            if part.offset != covered || part.len < SHORTEST_SEND {
                return Err(Direct::No);
            }
            covered += part.len;
        }
        if covered == len { Ok(parts) } else { Err(Direct::No) }
    }

    fn plan_rdma(
        &mut self,
        rails: &mut Rails<DeviceIo>,
        able: &[RailId],
        transfer: &Transfer<'_>,
    ) -> Result<Vec<Part>, Direct> {
        let (mut granted, mut unasked) = (Vec::new(), Vec::new());
        for &rail in able {
            match rails.get(rail).expect("the rail is working").rail.initiator.permission(transfer)
            {
                Permission::Granted { .. } => granted.push(rail),
                Permission::Unasked => unasked.push(rail),
                Permission::Denied => {}
            }
        }
        let (may_pass, len) = match transfer.opcode {
            Opcode::Write => {
                (transfer.backlog != Backlog::Blocking, transfer.remote.split_last_word().0.len)
            }
            _ => (transfer.backlog == Backlog::None, transfer.remote.len),
        };
        self.ask(rails, &unasked, transfer, !may_pass && !granted.is_empty())?;
        if granted.is_empty() { Err(Direct::No) } else { Ok(plan(rails, &granted, len)) }
    }

    pub(super) fn learn(&mut self, rails: &mut Rails<DeviceIo>) {
        self.awaits_fence &= self.has_fence_after_question;
        for Answer { rail, key } in std::mem::take(&mut self.answers) {
            if let Some(rail) = self.rail(rails, rail) {
                rail.learn(key);
            }
        }
    }

    /// A failure is told only once no part of any transfer is moving.
    pub(super) fn outcome(&mut self, rails: &mut Rails<DeviceIo>) -> Option<Outcome> {
        let mut busy: Vec<RailId> = Vec::new();
        for part in self.under_way.iter().flat_map(|transfer| &transfer.unfinished) {
            if !busy.contains(&part.rail) {
                busy.push(part.rail);
            }
        }
        for rail in busy {
            self.collect(rails, rail);
        }
        let has_landed = |it: &&UnderWay| it.unfinished.is_empty() && !it.has_failed;
        if let count @ 1.. = self.under_way.iter().take_while(has_landed).count() {
            self.under_way.drain(..count);
            return Some(Outcome::Landed(count));
        }
        if self.under_way.is_empty() || self.under_way.iter().any(|it| !it.unfinished.is_empty()) {
            return None;
        }
        self.under_way.clear();
        Some(Outcome::Unknown)
    }

    /// Takes in how the parts on one rail have ended.
    fn collect(&mut self, rails: &mut Rails<DeviceIo>, id: RailId) {
        let (mut landed, mut has_failed) = (0, rails.get(id).is_none());
        while let Some(outcome) = rails.get(id).and_then(|it| it.rail.initiator.outcome()) {
            match outcome {
                Outcome::Landed(count) => landed += count,
                Outcome::Refused | Outcome::Unknown => has_failed = true,
            }
        }
        let (mut sent, mut received, mut began) = (0, 0, None);
        for transfer in &mut self.under_way {
            let Some(index) = transfer.unfinished.iter().position(|part| part.rail == id) else {
                continue;
            };
            if landed != 0 {
                landed -= 1;
                began.get_or_insert(transfer.began);
                *(if transfer.is_read { &mut received } else { &mut sent }) +=
                    transfer.unfinished[index].len;
            } else if has_failed {
                transfer.has_failed = true;
            } else {
                break;
            }
            transfer.unfinished.swap_remove(index);
        }
        rails.count(id, sent, received);
        if let (Some(began), Some(active)) = (began, rails.get(id)) {
            active.on_direct_bytes(sent + received, began, Instant::now());
        }
        if sent != 0 {
            self.notices.push_back(Notice::Mark(id));
        }
        // Even if the rail has gone, the peer may not have heard so yet.
        if has_failed {
            (self.awaits_fence, self.has_fence_after_question) = (true, true);
            self.notices.push_back(Notice::Fence(id));
        }
    }
}

/// # Safety
/// As for `DirectAccess::start`.
unsafe fn start_part(rail: &mut Rail, part: &Transfer<'_>) -> Direct {
    if let Opcode::Send { .. } = part.opcode {
        // SAFETY: as the caller promises.
        return unsafe { rail.start_send(part, None) };
    }
    let Permission::Granted { destination, .. } = rail.initiator.permission(part) else {
        return Direct::No;
    };
    // SAFETY: as the caller promises.
    let started = unsafe { rail.start_rdma(part, destination, false) };
    rail.initiator.flush();
    started
}

/// The target.
impl Stripe {
    pub(super) fn answer(&mut self, rails: &mut Rails<DeviceIo>, grant: Option<Grant>) {
        let answer = |RailQuestion { rail, pair }| {
            let key = self.rail(rails, rail).map(|it| it.answer(PairName(pair.get()), grant));
            Answer { rail, key: key.unwrap_or_default() }
        };
        let answers = self.questions.iter().copied().map(answer).collect();
        self.questions.clear();
        self.notices.push_back(Notice::Answers(answers));
    }

    /// Posts a part of the buffer on each rail. A receive is cut only once, as its parts must agree.
    pub(super) fn post_receive(
        &mut self,
        rails: &mut Rails<DeviceIo>,
        message: u64,
        region: MemHandle,
        buffer: Span,
    ) {
        if message <= self.newest_message {
            return;
        }
        self.newest_message = message;
        let (mut parts, mut offset) = (Vec::new(), 0);
        for (index, share) in self.shares.iter().enumerate() {
            let is_last = index + 1 == self.shares.len();
            let span = buffer.skip(offset).take(if is_last {
                buffer.len
            } else {
                share.len.get() as usize
            });
            let Some(rail) = self.rail(rails, share.rail).filter(|_| span.len != 0) else {
                break;
            };
            let key = rail.post_receive(message, region, span);
            if key.len == 0 {
                break;
            }
            let (rail, pair, len) = (share.rail, key.question, key.len);
            parts.push(PostedPart {
                rail,
                pair,
                message: message.into(),
                offset: (offset as u32).into(),
                len,
            });
            offset += span.len;
        }
        self.notices.push_back(Notice::Posted(parts));
    }
}
