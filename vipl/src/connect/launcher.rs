//! The job that Open MPI, MPICH, Slurm or PBS has started this process in.

use std::{env, fmt, fs};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LauncherJob {
    launcher: &'static str,
    /// The same in every rank of the job, on every host.
    id: String,
}

impl LauncherJob {
    pub(crate) fn of_this_process() -> Option<Self> {
        Self::find(|name| env::var(name).ok().filter(|value| !value.is_empty()), hydra_control_port)
    }

    /// An MPI launcher comes first: it may start several jobs within one of the batch system's, and
    /// its ranks on different hosts may see different steps.
    fn find(
        var: impl Fn(&str) -> Option<String>,
        hydra: impl FnOnce() -> Option<String>,
    ) -> Option<Self> {
        let job = |launcher, id: Option<String>| id.map(|id| Self { launcher, id });
        let open_mpi = || {
            // Slurm sets the first of these too.
            let namespace = var("OMPI_COMM_WORLD_SIZE").and(var("PMIX_NAMESPACE"));
            let id = namespace.or_else(|| var("OMPI_MCA_ess_base_jobid"))?;
            // Before version 5, only 16 bits of that differ between jobs. This is a random number.
            Some(
                id + &var("OMPI_MCA_orte_precondition_transports")
                    .map_or(String::new(), |it| format!("/{it}")),
            )
        };
        let slurm = || {
            let id = var("SLURM_JOB_ID").or_else(|| var("SLURM_JOBID"))?;
            Some(id + &var("SLURM_STEP_ID").map_or(String::new(), |step| format!(".{step}")))
        };
        job("Open MPI", open_mpi())
            .or_else(|| {
                job("MPICH", var("PMI_RANK").or_else(|| var("PMI_ID")).and_then(|_| hydra()))
            })
            .or_else(|| job("Slurm", slurm()))
            .or_else(|| job("PBS", var("PBS_JOBID")))
    }

    /// What `VIPL_JOB=@launcher` stands for.
    pub(crate) fn name(&self) -> String {
        crate::via::settings::squeezed(&format!("{}:{}", self.launcher, self.id))
    }
}

impl fmt::Display for LauncherJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} job {}", self.launcher, self.id)
    }
}

/// MPICH's launcher puts no job name in the environment. Each rank descends from a proxy, though,
/// whose command line has the address at which its `mpiexec` listens.
fn hydra_control_port() -> Option<String> {
    let parent = |&pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent).find_map(|pid| {
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        let mut words = line.split('\0');
        words.next().filter(|program| program.contains("hydra_pmi_proxy"))?;
        words.skip_while(|&word| word != "--control-port").nth(1).map(str::to_owned)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name_in(environment: &str, hydra: Option<&str>) -> Option<String> {
        let var = |name: &str| {
            let mut pairs = environment.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|&(key, _)| key == name).map(|(_, value)| value.to_owned())
        };
        LauncherJob::find(var, || hydra.map(str::to_owned)).map(|job| job.name())
    }

    #[test]
    fn the_innermost_launcher_names_the_job() {
        const SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=2";
        for (environment, hydra, name) in [
            ("PBS_JOBID=12.Head".into(), None, "pbs:12.head"),
            ("SLURM_JOB_ID=7".into(), None, "slurm:7"),
            (format!("{SRUN} PMI_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.2"), None, "slurm:7.2"),
            (format!("{SRUN} PMI_RANK=0"), Some("h1:4000"), "mpich:h1:4000"),
            (
                format!("{SRUN} OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=prterun-h1-9@1"),
                None,
                "openmpi:prterun-h1-9@1",
            ),
        ] {
            assert_eq!(name_in(&environment, hydra).as_deref(), Some(name));
        }
        assert_eq!(name_in("HOME=/", Some("h1:4000")), None);
    }
}
