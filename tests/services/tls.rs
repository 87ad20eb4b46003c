//! rustls.

use std::io::{Read, Write};
use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection, StreamOwned};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use vipl_services::tls_config;
use vipl_tests::{pattern, suite};

use crate::{http, streams};

suite! {
    [
        https_runs_over_it,
        blocking_tls_runs_over_it_and_ends_in_order,
        a_server_with_another_certificate_is_refused,
    ]
}

/// A server with a new certificate, and a client that trusts only that.
fn configurations() -> (Arc<ServerConfig>, Arc<ClientConfig>) {
    let (server, certificate) = tls_config::server();
    (server, tls_config::client(certificate))
}

fn name() -> ServerName<'static> {
    tls_config::NAME.try_into().unwrap()
}

/// Each end keeps its stream until both have sent their `close_notify`, which is a write.
fn https_runs_over_it() {
    let (server, client) = configurations();
    streams(
        async |peer, mut stream| {
            http::serve(TlsAcceptor::from(server).accept(&mut stream).await.unwrap()).await;
            peer.meet();
        },
        async |peer, mut stream| {
            http::ask(TlsConnector::from(client).connect(name(), &mut stream).await.unwrap()).await;
            peer.meet();
        },
    );
}

fn blocking_tls_runs_over_it_and_ends_in_order() {
    const LEN: usize = 3 << 20;
    let (server, client) = configurations();
    streams(
        async |_, stream| {
            let (mut tls, mut bytes) =
                (StreamOwned::new(ServerConnection::new(server).unwrap(), stream), Vec::new());
            tls.read_to_end(&mut bytes).unwrap();
            assert!(bytes == pattern(1, LEN));
        },
        async |_, stream| {
            let mut tls = StreamOwned::new(ClientConnection::new(client, name()).unwrap(), stream);
            tls.write_all(&pattern(1, LEN)).unwrap();
            tls.conn.send_close_notify();
            tls.flush().unwrap();
        },
    );
}

fn a_server_with_another_certificate_is_refused() {
    let ((server, _), (_, client)) = (configurations(), configurations());
    streams(
        async |_, stream| _ = TlsAcceptor::from(server).accept(stream).await.unwrap_err(),
        async |_, stream| {
            let error = TlsConnector::from(client).connect(name(), stream).await.unwrap_err();
            assert!(error.to_string().contains("certificate"), "{error}");
        },
    );
}
