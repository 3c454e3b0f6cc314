"""The campaign service over gRPC: its servicer and its client."""

from collections.abc import Callable, Iterator

from grpc import ServicerContext as Context

from policyfuzz_protos.v1 import campaign_pb2 as pb
from policyfuzz_protos.v1 import campaign_pb2_grpc as pb_grpc
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.services import Campaigns, FileChunk, ignore_progress
from policyfuzz_services.domain.spec import CampaignSpec, EnvironmentSpec, Resources
from policyfuzz_services.domain.summary import Finding, Summary
from policyfuzz_services.runtime.rpc.channels import SLOW_CALL_SECONDS, Connection
from policyfuzz_services.runtime.rpc.messages import bundle_messages, pack, receive_bundle, unpack
from policyfuzz_services.runtime.rpc.serving import Service


def service(campaigns: Campaigns) -> Service:
    """Returns the gRPC service that offers `campaigns`, for a server to add."""
    add = pb_grpc.add_CampaignServiceServicer_to_server
    return Service(_Servicer(campaigns), add, pb.DESCRIPTOR)


class _Servicer(pb_grpc.CampaignServiceServicer):
    """Answers each gRPC call of campaign.proto by calling a `Campaigns` service."""

    def __init__(self, campaigns: Campaigns) -> None:
        self._campaigns = campaigns

    def Upload(self, requests: Iterator[pb.UploadRequest], _: Context) -> pb.UploadResponse:
        """Stores a streamed policy bundle, and replies with its hash."""
        return pb.UploadResponse(policy=self._campaigns.upload(receive_bundle(requests)))

    def DescribeEnvironment(
        self, request: pb.DescribeEnvironmentRequest, _: Context
    ) -> pb.DescribeEnvironmentResponse:
        """Replies with an environment's spaces, horizon and defaults."""
        info = self._campaigns.describe(unpack(EnvironmentSpec, request.env))
        return pack(pb.DescribeEnvironmentResponse, info=info)

    def Check(self, request: pb.CheckRequest, _: Context) -> pb.CheckResponse:
        """Runs the preflight on a spec, and replies with its findings."""
        findings = self._campaigns.check(unpack(CampaignSpec, request.spec))
        return pack(pb.CheckResponse, findings=findings)

    def Submit(self, request: pb.SubmitRequest, _: Context) -> pb.SubmitResponse:
        """Starts a campaign, and replies with its first summary."""
        summary = self._campaigns.submit(unpack(CampaignSpec, request.spec), request.id or None)
        return pack(pb.SubmitResponse, summary=summary)

    def Resume(self, request: pb.ResumeRequest, _: Context) -> pb.ResumeResponse:
        """Continues an interrupted campaign, and replies with its summary."""
        summary = self._campaigns.resume(request.id, unpack(Resources, request.resources))
        return pack(pb.ResumeResponse, summary=summary)

    def Watch(self, request: pb.WatchRequest, _: Context) -> Iterator[pb.WatchResponse]:
        """Streams a campaign's summaries until it has ended."""
        for summary in self._campaigns.watch(request.id):
            yield pack(pb.WatchResponse, summary=summary)

    def Cancel(self, request: pb.CancelRequest, _: Context) -> pb.CancelResponse:
        """Interrupts a campaign, and replies with its summary."""
        return pack(pb.CancelResponse, summary=self._campaigns.cancel(request.id))

    def List(self, request: pb.ListRequest, _: Context) -> pb.ListResponse:
        """Replies with the summaries of all campaigns."""
        return pack(pb.ListResponse, summaries=self._campaigns.summaries())

    def Download(self, request: pb.DownloadRequest, _: Context) -> Iterator[pb.DownloadResponse]:
        """Streams the files of a campaign's directory, in chunks."""
        for chunk in self._campaigns.download(request.id):
            yield pack(pb.DownloadResponse, chunk=chunk)


class RemoteCampaigns:
    """The `Campaigns` service of a server, reached over gRPC."""

    def __init__(self, connection: Connection) -> None:
        self._call, self._responses = connection.call, connection.responses
        self._stub = pb_grpc.CampaignServiceStub(connection.channel)

    def upload(self, bundle: bytes) -> str:
        """Streams a policy bundle to the server, and returns its hash."""
        requests = bundle_messages(pb.UploadRequest, bundle)
        return str(self._call(self._stub.Upload, requests, SLOW_CALL_SECONDS).policy)

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        """Asks the server for an environment's spaces, horizon and defaults."""
        request = pack(pb.DescribeEnvironmentRequest, env=env)
        response = self._call(self._stub.DescribeEnvironment, request, SLOW_CALL_SECONDS)
        return unpack(EnvironmentInfo, response.info)

    def check(
        self, spec: CampaignSpec, progress: Callable[[str], None] = ignore_progress
    ) -> list[Finding]:
        """Has the server run the preflight on a spec, and returns the findings."""
        progress("all checks, on the server")
        response = self._call(self._stub.Check, pack(pb.CheckRequest, spec=spec), SLOW_CALL_SECONDS)
        return [unpack(Finding, finding) for finding in response.findings]

    def submit(self, spec: CampaignSpec, campaign: str | None = None) -> Summary:
        """Starts a campaign on the server, and returns its first summary."""
        request = pack(pb.SubmitRequest, spec=spec, id=campaign)
        return unpack(Summary, self._call(self._stub.Submit, request, SLOW_CALL_SECONDS).summary)

    def resume(self, campaign: str, resources: Resources) -> Summary:
        """Has the server continue an interrupted campaign, and returns its summary."""
        request = pack(pb.ResumeRequest, id=campaign, resources=resources)
        return unpack(Summary, self._call(self._stub.Resume, request, SLOW_CALL_SECONDS).summary)

    def watch(self, campaign: str) -> Iterator[Summary]:
        """Yields the summaries that the server streams until the campaign has ended."""
        for response in self._responses(self._stub.Watch, pb.WatchRequest(id=campaign)):
            yield unpack(Summary, response.summary)

    def cancel(self, campaign: str) -> Summary:
        """Has the server interrupt a campaign, and returns its summary."""
        response = self._call(self._stub.Cancel, pb.CancelRequest(id=campaign), SLOW_CALL_SECONDS)
        return unpack(Summary, response.summary)

    def summaries(self) -> list[Summary]:
        """Asks the server for the summaries of all its campaigns."""
        response = self._call(self._stub.List, pb.ListRequest())
        return [unpack(Summary, summary) for summary in response.summaries]

    def download(self, campaign: str) -> Iterator[FileChunk]:
        """Yields the files of a campaign's directory on the server, in chunks."""
        for response in self._responses(self._stub.Download, pb.DownloadRequest(id=campaign)):
            yield unpack(FileChunk, response.chunk)
