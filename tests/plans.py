"""Plans for tests, resolved as a run resolves them."""

from repertory.actors.envs.environments import read_task
from repertory.config.loading import load_request
from repertory.config.resolver import preview, resolve, resolve_setup
from repertory.machine import Machine
from repertory.protos.spec import EnvSpec, Task
from repertory.protos.transport import Access
from repertory.roles.parts import Parts


def to_yaml(config):
    """As far as it is known without the task."""
    return preview(load_request(config))[1].text()


def setup_for(source=None, **sections):
    return resolve_setup(load_request(source, **sections))


def plan_for(source=None, task=None, machine=None, **sections):
    """`task` may be a spec. Without one, the environment is built and looked at."""
    request = load_request(source, **sections)
    task = (
        Task(task) if isinstance(task, EnvSpec) else task or read_task(resolve_setup(request).env)
    )
    return resolve(request, task, machine or Machine())


def plain_parts(config, task=None, access=None):
    """For the first invocation of a run with the plain defaults."""
    plan = plan_for(config, task, run={"defaults": "plain"})
    return Parts.of(plan, access or Access(""), 1)
