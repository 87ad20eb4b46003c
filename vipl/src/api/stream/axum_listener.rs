//! Serving axum's applications on a [`StreamListener`].

use std::io;
use std::time::Duration;

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};

use crate::{Address, Stream, StreamListener};

/// axum cannot be told that an accept has failed, so we try again after this pause.
const RETRY: Duration = Duration::from_millis(100);

impl Listener for StreamListener {
    type Io = Stream;
    type Addr = Address;

    async fn accept(&mut self) -> (Stream, Address) {
        loop {
            match self.accept_async().await {
                Ok(stream) => {
                    if let Some(peer) = stream.peer() {
                        return (stream, peer);
                    }
                }
                Err(error) => {
                    error.logged();
                    tokio::time::sleep(RETRY).await;
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<Address> {
        Ok(StreamListener::local_addr(self))
    }
}

/// Lets a handler take the client's address as a `ConnectInfo<Address>`.
impl Connected<IncomingStream<'_, StreamListener>> for Address {
    fn connect_info(stream: IncomingStream<'_, StreamListener>) -> Self {
        stream.remote_addr().clone()
    }
}
