from .analysis.inference_data import to_arviz as to_arviz
from .checks.evidence import evidence as evidence
from .checks.evidence import log_likelihood as log_likelihood
from .data.dataset import Data as Data
from .data.sources import load_data as load_data
from .errors import EavaeError as EavaeError
from .errors import EavaeWarning as EavaeWarning
from .models.posterior import Posterior as Posterior
from .models.priors import SoftplusLaplace as SoftplusLaplace
from .models.vae import EAVAE as EAVAE
from .report.page import Report as Report
from .reproduction.reproduce import reproduce as reproduce
from .restoration.result import Restoration as Restoration
from .runs.run import Run as Run
from .runs.run import load as load
from .scoring.encode import encode as encode
from .scoring.metrics import outlier_metrics as outlier_metrics
from .scoring.score import score as score
from .training.assemble import build as build
from .training.plan import Anneal as Anneal
from .workflow.analyze import analyze as analyze
from .workflow.audit import audit as audit
from .workflow.fitting import fit as fit
from .workflow.ppc import ppc as ppc
from .workflow.restore import restore as restore

__version__: str
