//! One end of a measurement: a connected VI, its buffers, and waits that Ctrl-C can end.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use vipl::{
    Access, Address, Buffer, Completion, Descriptor, ErrorKind, Fault, Nic, Region, RemoteAddress,
    Vi, ViState, WorkQueue,
};

use crate::Result;
use crate::interrupt::{self, CHECK_PERIOD};
use crate::plan::Plan;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The most bytes that `tell` sends.
const PLAN_LEN: usize = 40;

const LOST: &str = "the connection was lost";

pub struct Session {
    nic: Nic,
    pub vi: Vi,
    region: Region,
    /// The other end's region, as we last heard of it.
    remote: RemoteAddress,
    spare: Vec<Buffer>,
    scratch: Vec<u8>,
}

impl Session {
    pub fn new(nic: &Nic) -> Result<Self> {
        let vi = nic.vi().access(Access::READ_WRITE).create()?;
        let region = nic.region(8, Access::READ_WRITE)?;
        let remote = RemoteAddress::new(0, 0);
        Ok(Self { nic: nic.clone(), vi, region, remote, spare: Vec::new(), scratch: Vec::new() })
    }

    /// A second thread ends the attempt at a signal. Many short attempts would never reach a slow host.
    pub fn connect(&self, address: &Address) -> vipl::Result<()> {
        let (vi, (ended, has_ended)) = (&self.vi, mpsc::channel::<()>());
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while has_ended.recv_timeout(CHECK_PERIOD) == Err(RecvTimeoutError::Timeout) {
                    if interrupt::check().is_err() {
                        let _ = vi.disconnect();
                    }
                }
            });
            let _ended = ended;
            vi.connect(address, CONNECT_TIMEOUT).map(drop)
        })
    }

    /// Makes the memory that a plan needs, so that no round pays for it.
    pub fn prepare(&mut self, plan: &Plan) -> Result<()> {
        self.spare.retain(|buffer| buffer.capacity() == plan.size);
        while self.spare.len() <= plan.window() as usize {
            self.spare.push(self.nic.buffer_from(&vec![1; plan.size])?);
        }
        if self.region.len() != plan.region_len() {
            self.region = self.nic.region(plan.region_len(), Access::READ_WRITE)?;
        }
        self.scratch.resize(plan.size, 0);
        Ok(())
    }

    /// Sends a plan with the address of our region.
    pub fn tell(&mut self, plan: &Plan) -> Result<()> {
        let message = postcard::to_allocvec(&(plan, self.region.remote().to_bytes()))?;
        self.vi.post_send(message)?;
        self.next(WorkQueue::Send, true).map(drop)
    }

    /// `None` if the connection has ended.
    pub fn hear(&mut self) -> Result<Option<Plan>> {
        // `next` looks for a signal only while it waits, and in a quick round it never waits.
        interrupt::check()?;
        self.vi.post_recv(self.nic.buffer(PLAN_LEN)?)?;
        let message = match self.next(WorkQueue::Recv, true) {
            Err(_) if self.vi.state() == ViState::Error => return Ok(None),
            message => message?,
        };
        match postcard::from_bytes::<(Plan, _)>(message.data()) {
            Ok((plan, region)) if plan.is_valid() => {
                self.remote = RemoteAddress::from_bytes(region);
                Ok(Some(plan))
            }
            _ => Err("the other end is not this version of `vipl`".into()),
        }
    }

    #[inline]
    fn next(&self, queue: WorkQueue, blocking: bool) -> Result<Completion> {
        loop {
            let found = match (queue, blocking) {
                (WorkQueue::Send, false) => self.vi.poll_send(),
                (WorkQueue::Recv, false) => self.vi.poll_recv(),
                (WorkQueue::Send, true) => in_time(self.vi.wait_send(CHECK_PERIOD))?,
                (WorkQueue::Recv, true) => in_time(self.vi.wait_recv(CHECK_PERIOD))?,
            };
            match found {
                Some(completion)
                    if matches!(
                        completion.status(),
                        Err(Fault::Flushed | Fault::Transport | Fault::Partial)
                    ) =>
                {
                    return Err(LOST.into());
                }
                Some(completion) => return Ok(completion.check()?),
                None => interrupt::check()?,
            }
        }
    }

    #[inline]
    fn take(&mut self, plan: &Plan) -> Result<Buffer> {
        let mut buffer = self.spare.pop().map_or_else(|| self.nic.buffer(plan.size), Ok)?;
        buffer.set_len(plan.size);
        Ok(buffer)
    }

    #[inline]
    pub fn post_recv(&mut self, plan: &Plan) -> Result<()> {
        let buffer = self.take(plan)?;
        Ok(self.vi.post_recv(buffer)?)
    }

    /// Starts transfer `number`.
    #[inline]
    pub fn post(&mut self, plan: &Plan, number: u64) -> Result<()> {
        use crate::plan::Operation::*;
        let (mut buffer, remote) = (self.take(plan)?, self.remote.offset(plan.offset()));
        plan.fill(&mut buffer, number);
        Ok(self.vi.post_send(match plan.operation {
            Send => Descriptor::new(buffer),
            Write => Descriptor::rdma_write(buffer, remote),
            Read => Descriptor::rdma_read(buffer, remote),
        })?)
    }

    /// Takes the next completion, which must hold transfer `expected` if that is given.
    #[inline]
    pub fn reap(&mut self, plan: &Plan, queue: WorkQueue, expected: Option<u64>) -> Result<()> {
        let buffer = self.next(queue, plan.blocking)?.into_buffer();
        if let Some(number) = expected {
            plan.verify(&buffer, number)?;
        }
        self.spare.push(buffer);
        Ok(())
    }

    /// Waits, with no call to the library but a rare one, until write `number` has landed.
    pub fn watch(&mut self, plan: &Plan, number: u64) -> Result<()> {
        for spins in 1u64.. {
            if self.region.load(plan.region_len() - 8) == number {
                break;
            }
            if spins.is_multiple_of(1 << 16) || plan.blocking {
                interrupt::check()?;
                if self.vi.state() != ViState::Connected {
                    return Err(LOST.into());
                }
                std::thread::yield_now();
            }
        }
        if plan.check {
            self.region.read(plan.offset(), &mut self.scratch);
        }
        Ok(plan.verify(&self.scratch, number)?)
    }

    /// Puts the bytes of transfer `number` where the other end will read them.
    pub fn expose(&mut self, plan: &Plan, number: u64) {
        if plan.check {
            plan.fill(&mut self.scratch, number);
            self.region.write(plan.offset(), &self.scratch);
        }
    }
}

/// Turns a timeout into `None`.
pub fn in_time<T>(result: vipl::Result<T>) -> vipl::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Timeout => Ok(None),
        result => result.map(Some),
    }
}
