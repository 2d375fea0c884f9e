//! Not written yet: on a conflict, take the routing author's file.

/// Not written yet.
pub fn explain(
    _: &crate::topology::Topology,
    _: &super::Trace,
    _: ringway_ipc::shm::frame::Metadata,
) -> ringway_ipc::Explanation {
    todo!()
}
