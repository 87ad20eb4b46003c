//! A byte stream over a VI.
//!
//! Each message carries up to `CHUNK` bytes of the stream, and an empty one ends it. The VI's flow
//! control is the back-pressure, so the stream needs no messages of its own.

#[cfg(feature = "axum")]
mod axum_listener;
mod duplex;
#[cfg(feature = "futures-io")]
mod futures_io;
#[cfg(feature = "hyper")]
mod http_connector;
#[cfg(feature = "hyper")]
mod hyper_io;
mod linger;
mod listener;
mod read;
mod rules;
#[cfg(feature = "tokio")]
mod tokio_io;
mod write;

pub use self::duplex::Stream;
#[cfg(feature = "hyper")]
pub use self::http_connector::HttpConnector;
pub use self::listener::StreamListener;
pub use self::read::StreamReader;
pub use self::write::StreamWriter;
