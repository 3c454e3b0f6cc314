"""The job service over gRPC: its servicer and its client."""

from collections.abc import Iterable, Iterator

from grpc import ServicerContext as Context

from policyfuzz_protos.v1 import jobs_pb2 as pb
from policyfuzz_protos.v1 import jobs_pb2_grpc as pb_grpc
from policyfuzz_services.domain.errors import PolicyfuzzError, SetupError
from policyfuzz_services.domain.services import FileChunk
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.registry import JobSpec
from policyfuzz_services.jobs.service import Jobs
from policyfuzz_services.jobs.summary import JobSummary
from policyfuzz_services.runtime.rpc.channels import SLOW_CALL_SECONDS, Connection
from policyfuzz_services.runtime.rpc.messages import pack, unpack
from policyfuzz_services.runtime.rpc.serving import Service

_UPLOAD_SECONDS = 3_600.0


def service(jobs: Jobs) -> Service:
    """Returns the gRPC service that offers `jobs`, for a server to add."""
    return Service(_Servicer(jobs), pb_grpc.add_JobServiceServicer_to_server, pb.DESCRIPTOR)


class _Servicer(pb_grpc.JobServiceServicer):
    """Answers each gRPC call of jobs.proto by calling a `Jobs` service."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    def UploadFiles(
        self, requests: Iterator[pb.UploadFilesRequest], _: Context
    ) -> pb.UploadFilesResponse:
        """Stores streamed files as a job's input, and replies with the input's name."""

        def chunks() -> Iterator[FileChunk]:
            """Yields the uploaded chunks, and raises if the stream ends before its last message."""
            for request in requests:
                if request.HasField("chunk"):
                    yield unpack(FileChunk, request.chunk)
                if request.last:
                    return
            raise SetupError("The upload ended before its last message.")

        return pb.UploadFilesResponse(input=self._jobs.upload_files(chunks()))

    def ReadManifest(self, request: pb.ReadManifestRequest, _: Context) -> pb.ReadManifestResponse:
        """Replies with the manifest of a stored or uploaded campaign."""
        return pack(pb.ReadManifestResponse, manifest=self._jobs.manifest(request.campaign))

    def SubmitJob(self, request: pb.SubmitJobRequest, _: Context) -> pb.SubmitJobResponse:
        """Queues a job, and replies with its first summary."""
        summary = self._jobs.submit(unpack(JobSpec, request.spec), request.id or None)
        return pack(pb.SubmitJobResponse, summary=summary)

    def ResumeJob(self, request: pb.ResumeJobRequest, _: Context) -> pb.ResumeJobResponse:
        """Queues an interrupted job again, and replies with its summary."""
        return pack(pb.ResumeJobResponse, summary=self._jobs.resume(request.id))

    def WatchJob(self, request: pb.WatchJobRequest, _: Context) -> Iterator[pb.WatchJobResponse]:
        """Streams a job's summaries until it has ended."""
        for summary in self._jobs.watch(request.id):
            yield pack(pb.WatchJobResponse, summary=summary)

    def CancelJob(self, request: pb.CancelJobRequest, _: Context) -> pb.CancelJobResponse:
        """Interrupts a job, and replies with its summary."""
        return pack(pb.CancelJobResponse, summary=self._jobs.cancel(request.id))

    def ListJobs(self, request: pb.ListJobsRequest, _: Context) -> pb.ListJobsResponse:
        """Replies with the summaries of all jobs."""
        return pack(pb.ListJobsResponse, summaries=self._jobs.summaries())

    def FetchResult(self, request: pb.FetchResultRequest, _: Context) -> pb.FetchResultResponse:
        """Replies with a finished job's result, as JSON."""
        return pb.FetchResultResponse(result={"text": self._jobs.result(request.id)})

    def FetchFiles(
        self, request: pb.FetchFilesRequest, _: Context
    ) -> Iterator[pb.FetchFilesResponse]:
        """Streams the files that a finished job wrote, in chunks."""
        for chunk in self._jobs.files(request.id):
            yield pack(pb.FetchFilesResponse, chunk=chunk)


class RemoteJobs:
    """The `Jobs` service of a server, reached over gRPC."""

    def __init__(self, connection: Connection) -> None:
        self._call, self._responses = connection.call, connection.responses
        self._stub = pb_grpc.JobServiceStub(connection.channel)

    def upload_files(self, chunks: Iterable[FileChunk]) -> str:
        """Streams the chunks to the server, and returns the upload's name as a job's input."""
        failures: list[Exception] = []

        def requests() -> Iterator[pb.UploadFilesRequest]:
            """Yields a request for each chunk and then the last one, unless reading fails."""
            try:
                yield from (pack(pb.UploadFilesRequest, chunk=chunk) for chunk in chunks)
            except Exception as error:
                # gRPC would only log it. Without a last message, the server stores nothing.
                failures.append(error)
                return
            yield pb.UploadFilesRequest(last=True)

        try:
            return str(self._call(self._stub.UploadFiles, requests(), _UPLOAD_SECONDS).input)
        except PolicyfuzzError as error:
            raise (failures[0] if failures else error) from None

    def manifest(self, campaign: str) -> Manifest:
        """Asks the server for the manifest of a stored or uploaded campaign."""
        response = self._call(self._stub.ReadManifest, pb.ReadManifestRequest(campaign=campaign))
        return unpack(Manifest, response.manifest)

    def submit(self, spec: JobSpec, job: str | None = None) -> JobSummary:
        """Queues a job on the server, and returns its first summary."""
        request = pack(pb.SubmitJobRequest, spec=spec, id=job)
        return unpack(JobSummary, self._call(self._stub.SubmitJob, request).summary)

    def resume(self, job: str) -> JobSummary:
        """Has the server queue an interrupted job again, and returns its summary."""
        response = self._call(self._stub.ResumeJob, pb.ResumeJobRequest(id=job))
        return unpack(JobSummary, response.summary)

    def watch(self, job: str) -> Iterator[JobSummary]:
        """Yields the summaries that the server streams until the job has ended."""
        for response in self._responses(self._stub.WatchJob, pb.WatchJobRequest(id=job)):
            yield unpack(JobSummary, response.summary)

    def cancel(self, job: str) -> JobSummary:
        """Has the server interrupt a job, and returns its summary."""
        response = self._call(self._stub.CancelJob, pb.CancelJobRequest(id=job), SLOW_CALL_SECONDS)
        return unpack(JobSummary, response.summary)

    def summaries(self) -> list[JobSummary]:
        """Asks the server for the summaries of all its jobs."""
        response = self._call(self._stub.ListJobs, pb.ListJobsRequest())
        return [unpack(JobSummary, summary) for summary in response.summaries]

    def result(self, job: str) -> str:
        """Fetches a finished job's result from the server, as JSON."""
        return str(self._call(self._stub.FetchResult, pb.FetchResultRequest(id=job)).result.text)

    def files(self, job: str) -> Iterator[FileChunk]:
        """Yields the files that a finished job wrote on the server, in chunks."""
        for response in self._responses(self._stub.FetchFiles, pb.FetchFilesRequest(id=job)):
            yield unpack(FileChunk, response.chunk)
