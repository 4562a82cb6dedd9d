from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("data", "compressed", "last")
    DATA_FIELD_NUMBER: _ClassVar[int]
    COMPRESSED_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    compressed: bool
    last: bool
    def __init__(self, data: _Optional[bytes] = ..., compressed: bool = ..., last: bool = ...) -> None: ...

class Slab(_message.Message):
    __slots__ = ("index", "planes")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    PLANES_FIELD_NUMBER: _ClassVar[int]
    index: int
    planes: _containers.RepeatedCompositeFieldContainer[Chunk]
    def __init__(self, index: _Optional[int] = ..., planes: _Optional[_Iterable[_Union[Chunk, _Mapping]]] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("protocol",)
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    def __init__(self, protocol: _Optional[int] = ...) -> None: ...

class FileRequest(_message.Message):
    __slots__ = ("sha256", "offset", "size")
    SHA256_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    sha256: str
    offset: int
    size: int
    def __init__(self, sha256: _Optional[str] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class RollbackRequest(_message.Message):
    __slots__ = ("global_step",)
    GLOBAL_STEP_FIELD_NUMBER: _ClassVar[int]
    global_step: int
    def __init__(self, global_step: _Optional[int] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("action", "learner", "epochs", "max_tokens", "max_rounds", "max_steps", "dollars_per_hour")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[Order.Action]
        PAUSE: _ClassVar[Order.Action]
        RESUME: _ClassVar[Order.Action]
        SNAPSHOT: _ClassVar[Order.Action]
        EVICT: _ClassVar[Order.Action]
        EXTEND: _ClassVar[Order.Action]
        FINISH: _ClassVar[Order.Action]
        ADMIT: _ClassVar[Order.Action]
        RETIRE: _ClassVar[Order.Action]
        PRICE: _ClassVar[Order.Action]
    UNKNOWN: Order.Action
    PAUSE: Order.Action
    RESUME: Order.Action
    SNAPSHOT: Order.Action
    EVICT: Order.Action
    EXTEND: Order.Action
    FINISH: Order.Action
    ADMIT: Order.Action
    RETIRE: Order.Action
    PRICE: Order.Action
    ACTION_FIELD_NUMBER: _ClassVar[int]
    LEARNER_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    MAX_STEPS_FIELD_NUMBER: _ClassVar[int]
    DOLLARS_PER_HOUR_FIELD_NUMBER: _ClassVar[int]
    action: Order.Action
    learner: str
    epochs: float
    max_tokens: int
    max_rounds: int
    max_steps: int
    dollars_per_hour: float
    def __init__(self, action: _Optional[_Union[Order.Action, str]] = ..., learner: _Optional[str] = ..., epochs: _Optional[float] = ..., max_tokens: _Optional[int] = ..., max_rounds: _Optional[int] = ..., max_steps: _Optional[int] = ..., dollars_per_hour: _Optional[float] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("global_step",)
    GLOBAL_STEP_FIELD_NUMBER: _ClassVar[int]
    global_step: int
    def __init__(self, global_step: _Optional[int] = ...) -> None: ...

class LearnerMessage(_message.Message):
    __slots__ = ("hello", "report")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    report: Report
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ...) -> None: ...

class SyncerMessage(_message.Message):
    __slots__ = ("welcome", "directive", "dismissal")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    DIRECTIVE_FIELD_NUMBER: _ClassVar[int]
    DISMISSAL_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    directive: Directive
    dismissal: Dismissal
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., directive: _Optional[_Union[Directive, _Mapping]] = ..., dismissal: _Optional[_Union[Dismissal, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("name", "instance", "terms", "incarnation", "timeline", "revision")
    NAME_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    TIMELINE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    name: str
    instance: str
    terms: str
    incarnation: int
    timeline: int
    revision: int
    def __init__(self, name: _Optional[str] = ..., instance: _Optional[str] = ..., terms: _Optional[str] = ..., incarnation: _Optional[int] = ..., timeline: _Optional[int] = ..., revision: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("connection", "incarnation", "history_kept", "timeline", "revision")
    CONNECTION_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    HISTORY_KEPT_FIELD_NUMBER: _ClassVar[int]
    TIMELINE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    connection: int
    incarnation: int
    history_kept: bool
    timeline: int
    revision: int
    def __init__(self, connection: _Optional[int] = ..., incarnation: _Optional[int] = ..., history_kept: bool = ..., timeline: _Optional[int] = ..., revision: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("steps", "tokens", "cursor", "step_seconds", "loss", "ready", "idle", "leaving", "boundaries", "release_from", "release_to", "evaluated_step", "evaluated_loss", "evaluated_seconds", "peak_memory", "gpu_use", "dropped_rows", "evaluated_figures", "evaluated_answers", "out_of_work", "rows_per_second", "busy_rows", "applies_lr_scale", "echo", "own_batch", "figures", "completions", "failed_groups", "ends_run", "goal", "is_higher_better")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    IDLE_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    BOUNDARIES_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FROM_FIELD_NUMBER: _ClassVar[int]
    RELEASE_TO_FIELD_NUMBER: _ClassVar[int]
    EVALUATED_STEP_FIELD_NUMBER: _ClassVar[int]
    EVALUATED_LOSS_FIELD_NUMBER: _ClassVar[int]
    EVALUATED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PEAK_MEMORY_FIELD_NUMBER: _ClassVar[int]
    GPU_USE_FIELD_NUMBER: _ClassVar[int]
    DROPPED_ROWS_FIELD_NUMBER: _ClassVar[int]
    EVALUATED_FIGURES_FIELD_NUMBER: _ClassVar[int]
    EVALUATED_ANSWERS_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_WORK_FIELD_NUMBER: _ClassVar[int]
    ROWS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    BUSY_ROWS_FIELD_NUMBER: _ClassVar[int]
    APPLIES_LR_SCALE_FIELD_NUMBER: _ClassVar[int]
    ECHO_FIELD_NUMBER: _ClassVar[int]
    OWN_BATCH_FIELD_NUMBER: _ClassVar[int]
    FIGURES_FIELD_NUMBER: _ClassVar[int]
    COMPLETIONS_FIELD_NUMBER: _ClassVar[int]
    FAILED_GROUPS_FIELD_NUMBER: _ClassVar[int]
    ENDS_RUN_FIELD_NUMBER: _ClassVar[int]
    GOAL_FIELD_NUMBER: _ClassVar[int]
    IS_HIGHER_BETTER_FIELD_NUMBER: _ClassVar[int]
    steps: int
    tokens: int
    cursor: int
    step_seconds: float
    loss: float
    ready: bool
    idle: bool
    leaving: bool
    boundaries: int
    release_from: int
    release_to: int
    evaluated_step: int
    evaluated_loss: float
    evaluated_seconds: float
    peak_memory: int
    gpu_use: float
    dropped_rows: int
    evaluated_figures: _containers.RepeatedCompositeFieldContainer[Figure]
    evaluated_answers: _containers.RepeatedScalarFieldContainer[str]
    out_of_work: bool
    rows_per_second: float
    busy_rows: int
    applies_lr_scale: bool
    echo: float
    own_batch: int
    figures: _containers.RepeatedCompositeFieldContainer[Figure]
    completions: _containers.RepeatedCompositeFieldContainer[Completion]
    failed_groups: int
    ends_run: bool
    goal: str
    is_higher_better: bool
    def __init__(self, steps: _Optional[int] = ..., tokens: _Optional[int] = ..., cursor: _Optional[int] = ..., step_seconds: _Optional[float] = ..., loss: _Optional[float] = ..., ready: bool = ..., idle: bool = ..., leaving: bool = ..., boundaries: _Optional[int] = ..., release_from: _Optional[int] = ..., release_to: _Optional[int] = ..., evaluated_step: _Optional[int] = ..., evaluated_loss: _Optional[float] = ..., evaluated_seconds: _Optional[float] = ..., peak_memory: _Optional[int] = ..., gpu_use: _Optional[float] = ..., dropped_rows: _Optional[int] = ..., evaluated_figures: _Optional[_Iterable[_Union[Figure, _Mapping]]] = ..., evaluated_answers: _Optional[_Iterable[str]] = ..., out_of_work: bool = ..., rows_per_second: _Optional[float] = ..., busy_rows: _Optional[int] = ..., applies_lr_scale: bool = ..., echo: _Optional[float] = ..., own_batch: _Optional[int] = ..., figures: _Optional[_Iterable[_Union[Figure, _Mapping]]] = ..., completions: _Optional[_Iterable[_Union[Completion, _Mapping]]] = ..., failed_groups: _Optional[int] = ..., ends_run: bool = ..., goal: _Optional[str] = ..., is_higher_better: bool = ...) -> None: ...

class Figure(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: float
    def __init__(self, name: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...

class Completion(_message.Message):
    __slots__ = ("prompt", "text", "rewards")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    prompt: str
    text: str
    rewards: _containers.RepeatedCompositeFieldContainer[Figure]
    def __init__(self, prompt: _Optional[str] = ..., text: _Optional[str] = ..., rewards: _Optional[_Iterable[_Union[Figure, _Mapping]]] = ...) -> None: ...

class Directive(_message.Message):
    __slots__ = ("revision", "train", "draining", "finished", "codec", "versions", "wanted", "received", "leases", "keep_rows", "clock", "evaluate", "rows_per_step", "sent_at", "retire")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    TRAIN_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    CODEC_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    KEEP_ROWS_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_FIELD_NUMBER: _ClassVar[int]
    ROWS_PER_STEP_FIELD_NUMBER: _ClassVar[int]
    SENT_AT_FIELD_NUMBER: _ClassVar[int]
    RETIRE_FIELD_NUMBER: _ClassVar[int]
    revision: int
    train: bool
    draining: bool
    finished: bool
    codec: str
    versions: _containers.RepeatedScalarFieldContainer[int]
    wanted: _containers.RepeatedScalarFieldContainer[int]
    received: _containers.RepeatedScalarFieldContainer[int]
    leases: _containers.RepeatedCompositeFieldContainer[Lease]
    keep_rows: int
    clock: Clock
    evaluate: _containers.RepeatedScalarFieldContainer[int]
    rows_per_step: int
    sent_at: float
    retire: bool
    def __init__(self, revision: _Optional[int] = ..., train: bool = ..., draining: bool = ..., finished: bool = ..., codec: _Optional[str] = ..., versions: _Optional[_Iterable[int]] = ..., wanted: _Optional[_Iterable[int]] = ..., received: _Optional[_Iterable[int]] = ..., leases: _Optional[_Iterable[_Union[Lease, _Mapping]]] = ..., keep_rows: _Optional[int] = ..., clock: _Optional[_Union[Clock, _Mapping]] = ..., evaluate: _Optional[_Iterable[int]] = ..., rows_per_step: _Optional[int] = ..., sent_at: _Optional[float] = ..., retire: bool = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("position", "start", "count")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    position: int
    start: int
    count: int
    def __init__(self, position: _Optional[int] = ..., start: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class Clock(_message.Message):
    __slots__ = ("progress", "progress_per_step", "at_step", "lr_scale", "warmup")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_PER_STEP_FIELD_NUMBER: _ClassVar[int]
    AT_STEP_FIELD_NUMBER: _ClassVar[int]
    LR_SCALE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_FIELD_NUMBER: _ClassVar[int]
    progress: float
    progress_per_step: float
    at_step: int
    lr_scale: float
    warmup: float
    def __init__(self, progress: _Optional[float] = ..., progress_per_step: _Optional[float] = ..., at_step: _Optional[int] = ..., lr_scale: _Optional[float] = ..., warmup: _Optional[float] = ...) -> None: ...

class Dismissal(_message.Message):
    __slots__ = ("next", "reason")
    class Next(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        RECONNECT: _ClassVar[Dismissal.Next]
        DONE: _ClassVar[Dismissal.Next]
        REFUSED: _ClassVar[Dismissal.Next]
        RESTART: _ClassVar[Dismissal.Next]
    RECONNECT: Dismissal.Next
    DONE: Dismissal.Next
    REFUSED: Dismissal.Next
    RESTART: Dismissal.Next
    NEXT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    next: Dismissal.Next
    reason: str
    def __init__(self, next: _Optional[_Union[Dismissal.Next, str]] = ..., reason: _Optional[str] = ...) -> None: ...

class UploadFrame(_message.Message):
    __slots__ = ("push", "slab", "connection")
    PUSH_FIELD_NUMBER: _ClassVar[int]
    SLAB_FIELD_NUMBER: _ClassVar[int]
    CONNECTION_FIELD_NUMBER: _ClassVar[int]
    push: Push
    slab: Slab
    connection: int
    def __init__(self, push: _Optional[_Union[Push, _Mapping]] = ..., slab: _Optional[_Union[Slab, _Mapping]] = ..., connection: _Optional[int] = ...) -> None: ...

class Push(_message.Message):
    __slots__ = ("fragment", "sequence", "version", "codec", "steps", "tokens", "cursor", "final")
    FRAGMENT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CODEC_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    FINAL_FIELD_NUMBER: _ClassVar[int]
    fragment: int
    sequence: int
    version: int
    codec: str
    steps: int
    tokens: int
    cursor: int
    final: bool
    def __init__(self, fragment: _Optional[int] = ..., sequence: _Optional[int] = ..., version: _Optional[int] = ..., codec: _Optional[str] = ..., steps: _Optional[int] = ..., tokens: _Optional[int] = ..., cursor: _Optional[int] = ..., final: bool = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("connection", "fragment", "version", "lane", "lanes", "wait")
    CONNECTION_FIELD_NUMBER: _ClassVar[int]
    FRAGMENT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    connection: int
    fragment: int
    version: int
    lane: int
    lanes: int
    wait: bool
    def __init__(self, connection: _Optional[int] = ..., fragment: _Optional[int] = ..., version: _Optional[int] = ..., lane: _Optional[int] = ..., lanes: _Optional[int] = ..., wait: bool = ...) -> None: ...

class FetchFrame(_message.Message):
    __slots__ = ("update", "slab")
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    SLAB_FIELD_NUMBER: _ClassVar[int]
    update: Update
    slab: Slab
    def __init__(self, update: _Optional[_Union[Update, _Mapping]] = ..., slab: _Optional[_Union[Slab, _Mapping]] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("fragment", "version", "whole", "codec", "resolved", "revision")
    FRAGMENT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    CODEC_FIELD_NUMBER: _ClassVar[int]
    RESOLVED_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    fragment: int
    version: int
    whole: bool
    codec: str
    resolved: int
    revision: int
    def __init__(self, fragment: _Optional[int] = ..., version: _Optional[int] = ..., whole: bool = ..., codec: _Optional[str] = ..., resolved: _Optional[int] = ..., revision: _Optional[int] = ...) -> None: ...
