//! Accepting connections, bounding their number, and ending them.
//!
//! A connection is idle unless a job of its own runs or waits. When there are too many, the one that has been idle for
//! longest makes room, so clients that send nothing, send slowly or read nothing keep nobody out.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::Router;
use futures_util::future::{Either, select};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{self, AbortHandle, JoinSet};

use crate::{Shared, Stopper, routes};

/// Connections beyond those that can have a job.
const SPARE_CONNECTIONS: usize = 512;
/// What a client has for the head of a request, and again for its body.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
/// What clients have to read their answers, once the last one is complete and the server is ending.
const FAREWELL: Duration = Duration::from_secs(5);
/// The pause after the system has refused a connection, when none can be closed.
const BACKOFF: Duration = Duration::from_millis(50);

/// A connection's jobs, and when it was last of use.
#[derive(Clone)]
pub(crate) struct Activity(Arc<Mutex<(usize, Instant)>>);

impl Activity {
    pub(crate) fn note(&self, change: isize) {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *state = (state.0.saturating_add_signed(change), Instant::now());
    }

    fn idle_since(&self) -> Option<Instant> {
        let (jobs, since) = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        (jobs == 0).then_some(since)
    }
}

async fn converse(stream: TcpStream, router: Router, activity: Activity, stopper: Stopper) {
    _ = stream.set_nodelay(true);
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request| {
        activity.note(0);
        request.extensions_mut().insert(activity.clone());
        router.call(request)
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    let mut connection = pin!(
        http.timer(TokioTimer::new()).header_read_timeout(PATIENCE).serve_connection(TokioIo::new(stream), service)
    );
    if let Either::Right(_) = select(connection.as_mut(), pin!(stopper.wait())).await {
        connection.as_mut().graceful_shutdown();
        _ = connection.await;
    }
}

#[derive(Default)]
pub(crate) struct Open {
    tasks: JoinSet<()>,
    connections: HashMap<task::Id, (AbortHandle, Activity)>,
}

impl Open {
    /// Gives the clients a while to read their answers.
    pub(crate) async fn close(mut self) {
        _ = tokio::time::timeout(FAREWELL, async { while self.tasks.join_next().await.is_some() {} }).await;
    }

    fn forget_closed(&mut self) {
        while let Some(ended) = self.tasks.try_join_next_with_id() {
            self.connections.remove(&ended.map_or_else(|aborted| aborted.id(), |(id, ())| id));
        }
    }

    /// Closes the connection that has been idle for longest, and tells whether there was one.
    async fn make_room(&mut self) -> bool {
        let idle = self.connections.iter().filter_map(|(&id, (_, activity))| Some((activity.idle_since()?, id)));
        let Some((task, _)) = idle.min_by_key(|&(since, _)| since).and_then(|(_, id)| self.connections.remove(&id))
        else {
            return false;
        };
        task.abort();
        // Its socket closes once the runtime has had a turn.
        task::yield_now().await;
        true
    }
}

/// Serves `listener` until the server is stopped and its answers are out.
pub(crate) async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let most = shared.models.capacity() + SPARE_CONNECTIONS;
    let open = accept(listener, routes::router(shared.clone()), &shared.stopper, most).await;
    shared.models.drain().await;
    open.close().await;
}

/// Serves `listener` until it is stopped, and gives the connections that are left.
pub(crate) async fn accept(listener: TcpListener, router: Router, stopper: &Stopper, most: usize) -> Open {
    let mut open = Open::default();
    while let Either::Right((accepted, _)) = select(pin!(stopper.wait()), pin!(listener.accept())).await {
        open.forget_closed();
        let Ok((stream, _)) = accepted else {
            // Most likely the process is out of file handles.
            if !open.make_room().await {
                tokio::time::sleep(BACKOFF).await;
            }
            continue;
        };
        if open.connections.len() >= most {
            open.make_room().await;
        }
        let activity = Activity(Arc::new(Mutex::new((0, Instant::now()))));
        let task = open.tasks.spawn(converse(stream, router.clone(), activity.clone(), stopper.clone()));
        open.connections.insert(task.id(), (task, activity));
    }
    open
}
