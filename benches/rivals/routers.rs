//! Starts a router alone on the first core, and reads the CPU that it has used.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use shunter::clock::Seconds;
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::time::sleep;

use crate::clients::is_serving;

/// The default of `cache_aware`, which must shrink with the workers' time.
const MAX_WAIT_S: f64 = 300.0;
/// Linux gives a process's times in these units.
const TICKS_PER_SECOND: f64 = 100.0;
/// Some routers serve as soon as their first worker has registered.
const REGISTRATION: Duration = Duration::from_secs(3);

/// Dropping it kills the process.
pub struct Router {
    pub address: SocketAddr,
    process: Child,
    _folder: TempDir,
}

impl Router {
    /// `name` is a program, with an optional `:POLICY`.
    pub async fn start(name: &str, workers: &[SocketAddr], speedup: f64) -> Result<Self> {
        let folder = TempDir::new()?;
        let address = free_address()?;
        let command = command(name, address, workers, speedup, folder.path())?;
        let log = folder.path().join("log");
        let mut process = Command::new("taskset")
            .args(["-c", "0"])
            .args(command)
            .env("HF_HUB_OFFLINE", "1")
            .stdout(Stdio::null())
            .stderr(std::fs::File::create(&log)?)
            .kill_on_drop(true)
            .spawn()?;
        for _ in 0..600 {
            if is_serving(address).await {
                sleep(REGISTRATION).await;
                return Ok(Self { address, process, _folder: folder });
            }
            if process.try_wait()?.is_some() {
                break;
            }
            sleep(Duration::from_millis(100)).await;
        }
        bail!("{name} does not serve:\n{}", std::fs::read_to_string(log)?)
    }

    /// Its user and system time, over all its threads.
    pub fn cpu_seconds(&self) -> Result<Seconds> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.process.id().context("it has ended")?))?;
        let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let ticks: f64 = after_name.skip(11).take(2).map(str::parse::<f64>).sum::<Result<_, _>>()?;
        Ok(ticks / TICKS_PER_SECOND)
    }
}

fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

fn command(
    name: &str,
    address: SocketAddr,
    workers: &[SocketAddr],
    speedup: f64,
    folder: &Path,
) -> Result<Vec<String>> {
    let (program, policy) = name.split_once(':').map_or((name, None), |(program, policy)| (program, Some(policy)));
    let words = |line: String| Vec::from_iter(line.split_whitespace().map(String::from));
    let each_worker =
        |before: &str, after: &str| String::from_iter(workers.iter().map(|it| format!("{before}{it}{after}")));
    let admin = free_address()?;
    let router_flags = format!(
        "--host 127.0.0.1 --port {} --prometheus-host 127.0.0.1 --prometheus-port {} --worker-startup-check-interval 1 \
         --policy {} --worker-urls {}",
        address.port(),
        admin.port(),
        policy.unwrap_or("cache_aware"),
        each_worker(" http://", ""),
    );
    Ok(match program {
        "shunter" => {
            let policy = policy.map_or(format!("cache_aware:max_wait_s={}", MAX_WAIT_S / speedup), String::from);
            let flags = format!("--listen {address} --admin {admin} {}", each_worker(" --worker http://", ""));
            [vec![env!("CARGO_BIN_EXE_shunter").into(), "serve".into(), "--policy".into(), policy], words(flags)]
                .concat()
        }
        "sglang-router" => words(format!("sglang-router launch --log-level warn {router_flags}")),
        "vllm-router" => words(format!("vllm-router --log-level warning {router_flags}")),
        "smg" => words(format!(
            "smg launch --log-level warn --disable-tokenizer-autoload --load-monitor-interval 1 {router_flags}"
        )),
        "nginx" => {
            let servers = each_worker(" server ", ";");
            let config = format!(
                "daemon off; master_process off; pid nginx.pid; error_log stderr; events {{ worker_connections 16000; }}
                http {{ access_log off; client_max_body_size 0; client_body_buffer_size 1m; proxy_read_timeout 1h;
                  upstream workers {{ {servers} keepalive 512; }}
                  server {{ listen {address}; location / {{ proxy_pass http://workers; proxy_buffering off;
                    proxy_http_version 1.1; proxy_set_header Connection ''; }} }} }}"
            );
            std::fs::write(folder.join("nginx.conf"), config)?;
            ["nginx", "-c", "nginx.conf", "-p", &folder.display().to_string()].map(String::from).into()
        }
        _ => bail!("`{program}` is not shunter, sglang-router, vllm-router, smg or nginx"),
    })
}
