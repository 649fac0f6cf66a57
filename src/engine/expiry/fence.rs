//! What must still be true for a policy to delete.

use async_trait::async_trait;

use crate::engine::control::Context;
use crate::engine::deleter::FenceCheck;
use crate::engine::executor::Marks;
use crate::engine::{FenceError, TaskError};
use crate::store::Store;

pub struct PolicyFence<'a> {
    pub context: &'a Context,
    pub store: &'a dyn Store,
    pub bucket: &'a str,
}

#[async_trait]
impl FenceCheck for PolicyFence<'_> {
    async fn check_fence(&self) -> Result<(), TaskError> {
        let holder = Marks::read(self.store, self.bucket).await.map_err(unreadable)?.holder;
        let fence = self.context.cancel.race(self.context.control.fence()).await.map_err(unreadable)?;
        let unchanged = fence.map_err(unreadable)? == self.context.fence && holder.is_none();
        Ok(if unchanged { self.context.cancel.check().map_err(unreadable) } else { Err(FenceError::Changed) }?)
    }
}

fn unreadable(error: impl std::error::Error) -> FenceError {
    FenceError::Unreadable(error.to_string())
}
