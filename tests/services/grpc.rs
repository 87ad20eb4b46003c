//! tonic, and the example that uses it.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use tokio::task::JoinSet;
use vipl_services::{channel, echo, serve_echo};
use vipl_tests::{command, pattern, suite};

use crate::streams;

suite! {
    [
        concurrent_calls_get_their_own_answers,
        a_call_fails_when_the_server_dies,
        the_example_greets,
    ]
}

fn concurrent_calls_get_their_own_answers() {
    streams(
        // The client exits without a goodbye, which hyper may or may not get to see.
        async |_, stream| _ = serve_echo(stream).await,
        async |_, stream| {
            let (channel, mut calls) = (channel(stream).await.unwrap(), JoinSet::new());
            for seed in 0..100 {
                let (channel, message) = (channel.clone(), pattern(seed, 1 << (seed % 21)));
                calls.spawn(async move {
                    assert!(echo(channel, message.clone().into()).await.unwrap() == message)
                });
            }
            assert_eq!(calls.join_all().await.len(), 100);
        },
    );
}

fn a_call_fails_when_the_server_dies() {
    streams(
        async |peer, stream| {
            let channel = channel(stream).await.unwrap();
            assert_eq!(echo(channel.clone(), "alive".into()).await.unwrap(), "alive");
            peer.stop();
            let call = tokio::spawn(echo(channel, "dead".into()));
            tokio::task::yield_now().await;
            peer.kill();
            call.await.unwrap().unwrap_err();
        },
        async |_, stream| serve_echo(stream).await.unwrap(),
    );
}

fn the_example_greets() {
    const GRPC: &str = env!("CARGO_BIN_EXE_grpc");
    let (mut server, mut line) =
        (command(GRPC).stdout(Stdio::piped()).spawn().unwrap(), String::new());
    BufReader::new(server.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    let host = line.split_whitespace().last().unwrap();
    let greeted = command(GRPC).args([host, "Ada", "Grace"]).output().unwrap();
    assert!(
        greeted.status.success() && greeted.stdout == b"hello, Ada\nhello, Grace\n",
        "{greeted:?}"
    );
    let refused = command(GRPC).args([host, ""]).output().unwrap();
    assert!(String::from_utf8(refused.stderr).unwrap().contains("a name is needed"));
    server.kill().unwrap();
    server.wait().unwrap();
}
