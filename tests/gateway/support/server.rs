//! Another program that serves HTTP, on a loopback port of its own choosing.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process_group};

use super::{Folder, Request, eventually};

/// Killed when dropped, with whatever it has started.
pub struct Server {
    child: Child,
    address: String,
    folder: Folder,
}

impl Server {
    /// Runs `command` in `folder`, and returns once it has printed `marker` and its port.
    pub async fn start(mut command: Command, folder: Folder, marker: &str) -> Self {
        let log = File::create(folder.path("log")).unwrap();
        command.current_dir(folder.path("")).stdout(log.try_clone().unwrap()).stderr(log).process_group(0);
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let mut server = Self { child, address: String::new(), folder };
        eventually(&format!("{command:?} listens"), async || {
            let log = fs::read_to_string(server.folder.path("log")).unwrap();
            assert_eq!(server.child.try_wait().unwrap(), None, "{log}");
            let port = log.split_once(marker).and_then(|(_, rest)| rest.split_once(|c: char| !c.is_ascii_digit()));
            port.map(|(port, _)| server.address = format!("127.0.0.1:{port}")).is_some()
        })
        .await;
        server
    }

    pub fn request(&self, method: &str, path: &str) -> Request {
        Request::new(&self.address, method, path)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        _ = self.child.wait();
    }
}
