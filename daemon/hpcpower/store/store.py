"""The store's parts, on one database."""

from hpcpower.store.curves import CurveStore
from hpcpower.store.database import Database
from hpcpower.store.documents import DocumentStore
from hpcpower.store.folder import StateFolder
from hpcpower.store.jobs import JobStore
from hpcpower.store.submissions import SubmissionStore


class Store:
    def __init__(self, folder: StateFolder, url: str | None = None) -> None:
        if url is None:
            folder.touch(folder.database)
        self.database = Database(url or folder.database)
        self.jobs = JobStore(self.database)
        self.submissions = SubmissionStore(self.database)
        self.documents = DocumentStore(self.database)
        self.curves = CurveStore(self.database)
