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
        let job = |launcher, id: String, detail: Option<String>, separator| match detail {
            Some(detail) => Some(Self { launcher, id: format!("{id}{separator}{detail}") }),
            None => Some(Self { launcher, id }),
        };
        // Slurm sets PMIX_NAMESPACE too, but not the world's size.
        let namespace = var("OMPI_COMM_WORLD_SIZE").and(var("PMIX_NAMESPACE"));
        if let Some(id) = namespace.or_else(|| var("OMPI_MCA_ess_base_jobid")) {
            // Before version 5, only 16 bits of the id differ between jobs, so we add a random number
            // that the ranks share.
            job("Open MPI", id, var("OMPI_MCA_orte_precondition_transports"), '/')
        } else if (var("PMI_RANK").is_some() || var("PMI_ID").is_some())
            && let Some(id) = hydra()
        {
            Some(Self { launcher: "MPICH", id })
        } else if let Some(id) = var("SLURM_JOB_ID").or_else(|| var("SLURM_JOBID")) {
            job("Slurm", id, var("SLURM_STEP_ID"), '.')
        } else {
            Some(Self { launcher: "PBS", id: var("PBS_JOBID")? })
        }
    }

    /// What `VIPL_JOB=@launcher` stands for.
    pub(crate) fn name(&self) -> String {
        crate::settings::squeezed(&format!("{}:{}", self.launcher, self.id))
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
