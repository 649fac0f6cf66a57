//! What must still be true for a policy to delete.

use async_trait::async_trait;

use super::task::Task;
use crate::engine::deleter::FenceCheck;
use crate::engine::executor::Marks;
use crate::engine::{FenceError, TaskError};

pub struct PolicyFence<'a>(pub &'a Task);

#[async_trait]
impl FenceCheck for PolicyFence<'_> {
    async fn check_fence(&self) -> Result<(), TaskError> {
        let Task { context, bucket, schedule, .. } = self.0;
        let marks = Marks::read(bucket.store.as_ref(), &bucket.name).await.map_err(unreadable)?;
        let fence = context.cancel.race(context.control.fence()).await.map_err(unreadable)?.map_err(unreadable)?;
        // The cutover time decides which stamps make a version older than its write.
        if fence != context.fence
            || marks.holder_for(&*context.control).is_some()
            || marks.cutover != schedule.status.cutover_time
        {
            return Err(FenceError::Changed.into());
        }
        Ok(context.cancel.check().map_err(unreadable)?)
    }
}

fn unreadable(error: impl std::error::Error) -> FenceError {
    FenceError::Unreadable(error.to_string())
}
