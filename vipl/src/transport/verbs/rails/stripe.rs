//! Direct transfers over several rails: one at a time, with a part on each.
//!
//! If any part fails, the link repeats the whole through the stream. So that this is harmless,
//! nothing that goes directly shows the target that a transfer has ended: a write's last word and a
//! send's completion come by the stream, which delivers exactly once. Atomics never come here.

use std::collections::VecDeque;
use std::time::Instant;

use super::driver::Driver;
use super::notice::{Answer, Notice, Question};
use crate::os::span::Span;
use crate::transport::direct::{Direct, Grant, Opcode, Protection, RemoteKey, Transfer};
use crate::transport::verbs::address::PairName;
use crate::transport::verbs::rail::Rail;
use crate::transport::verbs::rails::{RailId, Rails};

/// For less, the round trips cost more than the stream's copies.
const SHORTEST: usize = 64 << 10;

#[derive(Clone, Copy)]
struct Part {
    rail: RailId,
    offset: usize,
    len: usize,
}

#[derive(Default)]
enum State {
    #[default]
    Idle,
    /// The peer has been asked to post these parts of its receive.
    Asked(Vec<Part>),
    UnderWay {
        unfinished: Vec<Part>,
        opcode: Opcode,
        began: Instant,
        has_failed: bool,
    },
}

#[derive(Default)]
pub(super) struct Stripe {
    state: State,
    /// They go before the link's next record.
    pub(super) notices: VecDeque<Notice>,
    /// The peer's latest.
    questions: Vec<Question>,
    answers: Vec<Answer>,
    /// The peer may not have read a fence yet, and no transfer may pass one.
    awaits_fence: bool,
    protection: Option<Protection>,
}

/// Calls `work` with one part as a transfer of its own.
fn with_part<T>(whole: &Transfer<'_>, part: Part, work: impl FnOnce(&Transfer<'_>) -> T) -> T {
    let (mut local, mut regions, mut skip, mut left) =
        (Vec::new(), Vec::new(), part.offset, part.len);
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

fn plan(rails: &mut Rails<Driver>, among: &[RailId], len: usize) -> Vec<Part> {
    let mut offset = 0;
    let parts = among.iter().zip(rails.split(len, among)).map(|(&rail, len)| {
        offset += len;
        Part { rail, offset: offset - len, len }
    });
    parts.filter(|part| part.len != 0).collect()
}

impl Stripe {
    pub(super) fn is_under_way(&self) -> bool {
        matches!(self.state, State::UnderWay { .. })
    }

    /// Whether a part is under way on a rail that has been given up.
    pub(super) fn has_lost_rail(&self, rails: &mut Rails<Driver>) -> bool {
        matches!(&self.state, State::UnderWay { unfinished, .. } if unfinished.iter().any(|part| rails.get(part.rail).is_none()))
    }

    pub(super) fn set_protection(
        &mut self,
        rails: &mut Rails<Driver>,
        protection: Option<Protection>,
    ) {
        if std::mem::replace(&mut self.protection, protection) != protection {
            rails.all().for_each(|rail| rail.set_protection(protection));
        }
    }

    /// It may have come up since the protection was set.
    fn rail<'a>(&self, rails: &'a mut Rails<Driver>, id: RailId) -> Option<&'a mut Rail> {
        let rail = &mut rails.get(id)?.rail;
        rail.set_protection(self.protection);
        Some(rail)
    }

    pub(super) fn on_notice(&mut self, rails: &mut Rails<Driver>, notice: Notice) {
        match notice {
            Notice::Mark(_) => {}
            Notice::Fence(rail) => {
                rails.get(rail.into()).into_iter().for_each(|it| it.rail.close_target())
            }
            Notice::Questions(questions) => self.questions = questions,
            Notice::Answers(answers) => self.answers = answers,
        }
    }
}

/// The initiator.
impl Stripe {
    /// # Safety
    /// As for `DirectAccess::start`.
    pub(super) unsafe fn start(
        &mut self,
        rails: &mut Rails<Driver>,
        transfer: &Transfer<'_>,
    ) -> Direct {
        if self.is_under_way() {
            return Direct::Busy;
        }
        let remote = transfer.remote;
        if remote.len < SHORTEST || remote.address.checked_add(remote.len).is_none() {
            return Direct::No;
        }
        let parts = match (transfer.opcode, std::mem::take(&mut self.state)) {
            (Opcode::Atomic(_), _) => Err(Direct::No),
            (Opcode::Send, State::Asked(parts)) if transfer.asked => {
                self.granted(rails, transfer, parts)
            }
            (Opcode::Send, _) => Err(self.ask_for_receive(rails, transfer)),
            (Opcode::Write | Opcode::Read, _) => self.plan_rdma(rails, transfer),
        };
        let mut unfinished = match parts {
            Ok(parts) if transfer.acknowledged => parts,
            Ok(_) => return Direct::NotYet,
            Err(step) => return step,
        };
        let (began, transfer) = (Instant::now(), Transfer { asked: true, ..*transfer });
        let started = unfinished.iter().take_while(|&&part| {
            // SAFETY: as the caller promises.
            let start =
                |rail: &mut Rail| with_part(&transfer, part, |it| unsafe { rail.start(it) });
            matches!(self.rail(rails, part.rail).map(start), Some(Direct::Started))
        });
        let count @ 1.. = started.count() else { return Direct::No };
        let (opcode, has_failed) = (transfer.opcode, count != unfinished.len());
        unfinished.truncate(count);
        self.state = State::UnderWay { unfinished, opcode, began, has_failed };
        if opcode == Opcode::Write { Direct::BodyStarted } else { Direct::Started }
    }

    /// The question for a rail that has no key. `None` if it cannot make such a transfer.
    fn question(
        &self,
        rails: &mut Rails<Driver>,
        transfer: &Transfer<'_>,
        part: Part,
    ) -> Option<Question> {
        let rail = self.rail(rails, part.rail).filter(|_| !transfer.asked)?;
        let unacknowledged = Transfer { acknowledged: false, ..*transfer };
        // SAFETY: nothing is started behind requests that have not been acknowledged.
        let Direct::Ask(pair) = with_part(&unacknowledged, part, |it| unsafe { rail.start(it) })
        else {
            return None;
        };
        let [offset, len] = [part.offset, part.len].map(|number| (number as u32).into());
        Some(Question { rail: part.rail.into(), pair: pair.into(), offset, len })
    }

    fn ask(&mut self, questions: Vec<Question>) -> Direct {
        // The link comes back for as long as the stream has no room.
        self.notices.retain(|notice| !matches!(notice, Notice::Questions(_)));
        self.notices.push_back(Notice::Questions(questions));
        Direct::Ask(0)
    }

    fn ask_for_receive(&mut self, rails: &mut Rails<Driver>, transfer: &Transfer<'_>) -> Direct {
        let parts = plan(rails, &rails.working(), transfer.remote.len);
        let questions: Option<Vec<_>> =
            parts.iter().map(|&part| self.question(rails, transfer, part)).collect();
        let Some(questions) = questions.filter(|it| !it.is_empty()) else { return Direct::No };
        self.state = State::Asked(parts);
        self.ask(questions)
    }

    fn granted(
        &self,
        rails: &mut Rails<Driver>,
        transfer: &Transfer<'_>,
        parts: Vec<Part>,
    ) -> Result<Vec<Part>, Direct> {
        let working = rails.working();
        let is_granted = |&part: &Part| {
            let is_allowed =
                |rail: &mut Rail| with_part(transfer, part, |it| rail.initiator.is_allowed(it));
            working.contains(&part.rail)
                && self.rail(rails, part.rail).and_then(is_allowed) == Some(true)
        };
        if parts.iter().all(is_granted) { Ok(parts) } else { Err(Direct::No) }
    }

    fn plan_rdma(
        &mut self,
        rails: &mut Rails<Driver>,
        transfer: &Transfer<'_>,
    ) -> Result<Vec<Part>, Direct> {
        let (mut ready, mut questions) = (Vec::new(), Vec::new());
        for rail in rails.working() {
            let whole = Part { rail, offset: 0, len: transfer.remote.len };
            match self.rail(rails, rail).and_then(|it| it.initiator.is_allowed(transfer)) {
                Some(true) => ready.push(rail),
                Some(false) => {}
                None => questions.extend(self.question(rails, transfer, whole)),
            }
        }
        // Any answer also shows that all before the question has been read.
        let must_wait = !transfer.asked && (!transfer.acknowledged || self.awaits_fence);
        if !questions.is_empty() || (must_wait && !ready.is_empty()) {
            return Err(self.ask(questions));
        }
        let body = match transfer.opcode {
            Opcode::Write => transfer.remote.split_last_word().0,
            _ => transfer.remote,
        };
        if ready.is_empty() { Err(Direct::No) } else { Ok(plan(rails, &ready, body.len)) }
    }

    pub(super) fn learn(&mut self, rails: &mut Rails<Driver>) {
        self.awaits_fence = false;
        for Answer { rail, key } in std::mem::take(&mut self.answers) {
            self.rail(rails, rail.into()).into_iter().for_each(|rail| rail.learn(key));
        }
    }

    /// Whether the transfer succeeded, once every part has ended.
    pub(super) fn outcome(&mut self, rails: &mut Rails<Driver>) -> Option<bool> {
        let State::UnderWay { unfinished, opcode, began, has_failed } = &mut self.state else {
            return None;
        };
        unfinished.retain(|&Part { rail: id, len, .. }| {
            match rails.get(id).map_or(Some(false), |active| active.rail.initiator.outcome()) {
                None => return true,
                // Even if the rail has gone, the peer may not have heard so yet.
                Some(false) => {
                    (*has_failed, self.awaits_fence) = (true, true);
                    self.notices.push_back(Notice::Fence(id.into()));
                }
                Some(true) => {
                    rails
                        .get(id)
                        .into_iter()
                        .for_each(|it| it.direct_rate.measure(len, began.elapsed()));
                    let (sent, received) =
                        if *opcode == Opcode::Read { (0, len) } else { (len, 0) };
                    rails.count(id, sent, received);
                    self.notices.extend((*opcode != Opcode::Read).then(|| Notice::Mark(id.into())));
                }
            }
            false
        });
        let outcome = unfinished.is_empty().then_some(!*has_failed)?;
        self.state = State::Idle;
        Some(outcome)
    }
}

/// The target.
impl Stripe {
    /// The result has rights if any rail has been granted anything.
    pub(super) fn answer(&mut self, rails: &mut Rails<Driver>, grant: Option<Grant>) -> RemoteKey {
        let questions = std::mem::take(&mut self.questions);
        // A part that is posted in vain costs its queue pair.
        let grant = grant.filter(|grant| {
            let can_take = |it: &Question| {
                self.rail(rails, it.rail.into())
                    .is_some_and(|rail| rail.can_receive_in(grant.region))
            };
            !grant.for_receive || questions.iter().all(can_take)
        });
        let mut key_for = |question: &Question| {
            let (mut grant, id) = (grant?, question.rail.into());
            if grant.for_receive {
                let [offset, len] = [question.offset, question.len].map(|it| it.get() as usize);
                grant.span = Some(Span::new(grant.span.address + offset, len))
                    .filter(|&part| grant.span.contains(part))?;
            }
            let key = self.rail(rails, id)?.answer(PairName(question.pair.get()), grant)?;
            rails.count(id, 0, if grant.for_receive { grant.span.len } else { 0 });
            Some(key)
        };
        let answer = |it: &Question| Answer { rail: it.rail, key: key_for(it).unwrap_or_default() };
        let answers: Vec<_> = questions.iter().map(answer).collect();
        let granted = answers.iter().map(|it| it.key.access).max().unwrap_or_default();
        self.notices.push_back(Notice::Answers(answers));
        RemoteKey { access: granted, ..RemoteKey::default() }
    }
}
