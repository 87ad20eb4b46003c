//! The listening end of `vipl ping` and `vipl perf`.

use vipl::{Nic, Request, WorkQueue};

use crate::Result;
use crate::interrupt::{self, CHECK_PERIOD};
use crate::plan::{Operation, Plan};
use crate::session::{Session, in_time};

/// Serves one initiator after another. With `parent`, it serves one, and ends if that process does.
pub fn serve(nic: &Nic, name: &str, once: bool, parent: Option<u32>) -> Result<()> {
    let listener = nic.listen(name)?;
    if parent.is_none() {
        eprintln!("listening on {} at {}; stop with Ctrl-C", nic.name(), nic.host());
    }
    loop {
        interrupt::check()?;
        if parent.is_some_and(|parent| parent != std::os::unix::process::parent_id()) {
            return Ok(());
        }
        let Some(request) = in_time(listener.wait(CHECK_PERIOD))? else { continue };
        let (mut session, peer) = (Session::new(nic)?, request.peer().host().ip());
        let served = respond(request, &mut session);
        if once || parent.is_some() {
            return served;
        }
        interrupt::check()?;
        match served {
            Ok(()) => eprintln!("served {peer}"),
            Err(error) => eprintln!("vipl: {peer}: {error}"),
        }
    }
}

fn respond(request: Request, session: &mut Session) -> Result<()> {
    request.accept(&session.vi)?;
    while let Some(plan) = session.hear()? {
        session.prepare(&plan)?;
        match plan.operation {
            Operation::Send => echo_or_sink(session, &plan)?,
            Operation::Write if !plan.stream => {
                session.tell(&plan)?;
                for number in plan.numbers() {
                    session.watch(&plan, number)?;
                    session.post(&plan, number)?;
                    session.reap(&plan, WorkQueue::Send, None)?;
                }
            }
            Operation::Write => {
                session.tell(&plan)?;
                session.hear()?;
                session.watch(&plan, plan.numbers().end - 1)?;
            }
            Operation::Read => {
                session.expose(&plan, plan.first);
                session.tell(&plan)?;
                session.hear()?;
            }
        }
        session.tell(&plan)?;
    }
    Ok(())
}

fn echo_or_sink(session: &mut Session, plan: &Plan) -> Result<()> {
    for _ in 0..plan.window().min(plan.count) {
        session.post_recv(plan)?;
    }
    session.tell(plan)?;
    for number in plan.numbers() {
        session.reap(plan, WorkQueue::Recv, Some(number))?;
        if !plan.stream {
            session.post(plan, number)?;
            session.reap(plan, WorkQueue::Send, None)?;
        }
        if number + plan.window() < plan.numbers().end {
            session.post_recv(plan)?;
        }
    }
    Ok(())
}
