//! What only a filer tells or takes: identities, and a bucket's quota and ACL.

pub mod iam {
    tonic::include_proto!("iam_pb");
}

use prost::Message;
use tonic::transport::Channel;
use tonic::{Code, Status};

use self::iam::seaweed_identity_access_management_client::SeaweedIdentityAccessManagementClient as Client;
use super::{Filer, wire};
use crate::store::{Result, lacking, rejected};

impl Filer {
    pub async fn find_bucket(&self, bucket: &str) -> Result<Option<wire::Entry>> {
        Ok(self.entries(self.buckets_directory().await?, bucket, "", 1).await?.pop().filter(|it| it.name == bucket))
    }

    pub async fn bucket(&self, bucket: &str) -> Result<wire::Entry> {
        self.find_bucket(bucket).await?.ok_or_else(|| rejected(format!("filer {} lacks the bucket", self.address)))
    }

    pub async fn put_quota(&self, bucket: &str, bytes: i64) -> Result<()> {
        let directory = self.buckets_directory().await?.to_owned();
        let lookup = wire::LookupRequest { directory: directory.clone(), name: bucket.to_owned() };
        let mut entry = self.in_time(self.client.clone().lookup_directory_entry(lookup)).await?.into_inner().entry;
        // Of a field that comes twice, the last counts.
        entry.extend(wire::Entry { quota: Some(bytes), ..wire::Entry::default() }.encode_to_vec());
        let request = wire::UpdateEntryRequest { directory, entry };
        self.in_time(self.client.clone().update_entry(request)).await.map(drop)
    }

    /// `None` for a user that does not exist.
    async fn about_user<T>(&self, call: impl Future<Output = std::result::Result<T, Status>>) -> Result<Option<T>> {
        let answer = self.in_time(async {
            match call.await {
                Err(status) if status.code() == Code::NotFound => Ok(Ok(None)),
                Err(status) if matches!(status.code(), Code::Unimplemented | Code::FailedPrecondition) => Ok(Err(())),
                answer => answer.map(|answer| Ok(Some(answer))),
            }
        });
        answer.await?.map_err(|()| lacking("service for identities on its filer"))
    }

    fn users(&self) -> Client<Channel> {
        Client::new(self.channel.clone())
    }

    pub async fn user(&self, username: String) -> Result<Option<iam::Identity>> {
        let answer = self.about_user(self.users().get_user(iam::GetUserRequest { username })).await?;
        Ok(answer.and_then(|answer| answer.into_inner().identity))
    }

    pub async fn put_user(&self, identity: iam::Identity, is_new: bool) -> Result<()> {
        let (username, identity) = (identity.name.clone(), Some(identity));
        let answer = match is_new {
            true => self.about_user(self.users().create_user(iam::CreateUserRequest { identity })).await?,
            false => self.about_user(self.users().update_user(iam::UpdateUserRequest { username, identity })).await?,
        };
        answer.map(drop).ok_or_else(|| rejected("the user has been deleted meanwhile"))
    }
}
