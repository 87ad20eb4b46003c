//! Making the connections of hyper's and tonic's clients.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::Uri;

use crate::via::error::{Error, Result};
use crate::{Address, Nic, Stream};

/// Connects the client of hyper-util or tonic to a [`StreamListener`](crate::StreamListener).
///
/// The URI of a request gives the host, as for [`Nic::resolve`]. Without a port, it means the NIC's
/// own port, and not 80. The connector gives the listener's name.
///
/// ```
/// use std::time::Duration;
/// use hyper_util::client::legacy::{Builder, Client};
/// use vipl::{HttpConnector, Nic};
///
/// fn client(builder: &Builder, nic: &Nic) -> Client<HttpConnector, String> {
///     builder.build(HttpConnector::new(nic, "web", Duration::from_secs(5)))
/// }
/// ```
#[derive(Clone, Debug)]
pub struct HttpConnector {
    nic: Nic,
    discriminator: Vec<u8>,
    timeout: Option<Duration>,
    enforces_http: bool,
}

impl HttpConnector {
    /// `timeout` is for each connection, as in [`Stream::connect`].
    pub fn new(
        nic: &Nic,
        discriminator: impl AsRef<[u8]>,
        timeout: impl Into<Option<Duration>>,
    ) -> Self {
        Self {
            nic: nic.clone(),
            discriminator: discriminator.as_ref().into(),
            timeout: timeout.into(),
            enforces_http: true,
        }
    }

    /// Whether it refuses a URI whose scheme is not `http`. At first it does, since it speaks no
    /// TLS. Turn that off if you wrap it in a connector that does.
    pub fn enforce_http(&mut self, on: bool) {
        self.enforces_http = on;
    }

    async fn connect(self, uri: Uri) -> Result<Stream> {
        if self.enforces_http && uri.scheme_str() != Some("http") {
            let why = "HttpConnector speaks no TLS, and takes only a URI that starts with http://";
            return Err(Error::parameter(why));
        }
        let authority = uri.authority().map_or("", |authority| authority.as_str());
        // A user and a password may come before the host.
        let host = authority.rsplit_once('@').map_or(authority, |(_, host)| host);
        let address = Address::new(self.nic.resolve_async(host).await?, &self.discriminator)?;
        Stream::connect_async(&self.nic, &address, self.timeout).await
    }
}

impl tower_service::Service<Uri> for HttpConnector {
    type Response = Stream;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Stream>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        Box::pin(self.clone().connect(uri))
    }
}
