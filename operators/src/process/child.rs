//! Starts a program so that nothing of it can outlive us.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

use super::Program;

const SHELL: &str = "/bin/sh";

/// Waits until our end of its pipe closes, which it does however we die, and then kills its own process group.
const WATCHDOG: &str = "read -r nothing; kill -s KILL 0";

/// A running program, in a process group that is killed on drop.
pub(super) struct Family {
    pub child: Child,
    /// The leader of the group. Until it is waited for, the group's number can't go to another.
    watchdog: Option<Child>,
}

impl Family {
    pub fn start(program: &Program) -> io::Result<Family> {
        let mut watch = Command::new(SHELL);
        watch.args(["-c", WATCHDOG]).env_clear().process_group(0);
        // A system without a shell still runs programs; they are then only killed on drop.
        let watchdog = watch.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok();
        let group = watchdog.as_ref().map_or(0, |leader| leader.id() as i32);

        let spawn = |command: &mut Command| {
            command.args(&program.arguments).envs(program.environment.iter().cloned()).process_group(group);
            if let Some(folder) = &program.folder {
                command.current_dir(folder);
            }
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
        };
        let started = spawn(&mut Command::new(&program.path)).or_else(|cause| match cause.raw_os_error() {
            // As for `execvp`, a script without a `#!` line is a shell script.
            Some(libc::ENOEXEC) => spawn(Command::new(SHELL).arg(&program.path)),
            _ => Err(cause),
        });
        match started {
            Ok(child) => Ok(Family { child, watchdog }),
            Err(cause) => {
                watchdog.into_iter().for_each(|mut leader| end(&mut leader));
                Err(cause)
            }
        }
    }
}

/// These calls fail only if the process has ended already.
fn end(process: &mut Child) {
    let _ = process.kill();
    let _ = process.wait();
}

impl Drop for Family {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(self.watchdog.as_ref().unwrap_or(&self.child)), Signal::KILL);
        end(&mut self.child);
        self.watchdog.iter_mut().for_each(end);
    }
}

/// Makes our end of a pipe never block, and the pipe deep enough for both ends to work at once.
pub(super) fn prepare_pipe(pipe: impl AsFd) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        const PIPE_BYTES: libc::c_int = 256 << 10;
        // SAFETY: the descriptor is open, and this command takes an integer. If it fails, the pipe keeps its size.
        unsafe { libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(&pipe.as_fd()), libc::F_SETPIPE_SZ, PIPE_BYTES) };
    }
    Ok(rustix::io::ioctl_fionbio(pipe, true)?)
}
