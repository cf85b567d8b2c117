; What stands between XLA and a kernel. It never enters Python.
;
; On a CPU, the calling thread runs the kernel, and asks XLA's thread pool for helpers to run it too. They all
; draw work from one queue. The caller waits only for helpers that have started, so a busy pool
; cannot deadlock it. A helper that starts late finds the job closed, and the last to leave frees it.

; The members that are used of the structures in jaxlib's include/xla/ffi/api/c_api.h.
%List = type {i64, ptr, i64, ptr, ptr}                 ; size, extension, count, types, items
%Frame = type {i64, ptr, ptr, ptr, i32, %List, %List}  ; size, extension, api, context, stage, args, results
%Buffer = type {i64, ptr, i32, ptr}                    ; size, extension, dtype, data
%Api = type {[8 x ptr], ptr, ptr, ptr, [6 x ptr], ptr} ; ..., Error_Destroy, _, Stream_Get, ..., ThreadPool_Schedule

%Budget = type {i64, i64, i64, i64}  ; cores, held, callers, helpers: see core/threads.py
%Job = type {
  i64,         ; 0: threads that still refer to it
  i64,         ; 1: helpers at work, plus 2^32 once no more may start
  i64,         ; 2: shares of the scratch memory that are taken
  ptr, ptr,    ; 3, 4: the kernel, and its buffers
  ptr, i64,    ; 5, 6: the scratch memory, and the bytes of one share
  [16 x i64],  ; 7: the caller's fenv_t. XLA flushes subnormals to zero, and helpers must do as it does.
  i64,         ; 8: the queue, on a cache line of its own
  [7 x i64]
}

@budget = external global %Budget
declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @fegetenv(ptr)
declare i32 @fesetenv(ptr)
declare i32 @sched_yield()
declare i32 @usleep(i32)
declare i64 @llvm.smax.i64(i64, i64)

; Before any real call, XLA asks a handler for the version of the API that it was written for.
define i1 @jaxplan_answered(ptr %frame) {
  %extension.at = getelementptr %Frame, ptr %frame, i64 0, i32 1
  %extension = load ptr, ptr %extension.at
  %has.extension = icmp ne ptr %extension, null
  br i1 %has.extension, label %look, label %no
look:
  %type.at = getelementptr i8, ptr %extension, i64 8
  %type = load i32, ptr %type.at
  %is.metadata = icmp eq i32 %type, 1
  br i1 %is.metadata, label %answer, label %no
answer:
  %metadata.at = getelementptr i8, ptr %extension, i64 24
  %metadata = load ptr, ptr %metadata.at
  %version = getelementptr i8, ptr %metadata, i64 24
  store {i32, i32, i32} {i32 0, i32 1, i32 0}, ptr %version  ; major, minor, traits
  ret i1 true
no:
  ret i1 false
}

; Writes the addresses of a list's buffers to `into`, and gives the place after them.
define internal ptr @copy(ptr %list, ptr %into) {
start:
  %count.at = getelementptr %List, ptr %list, i64 0, i32 2
  %count = load i64, ptr %count.at
  %items.at = getelementptr %List, ptr %list, i64 0, i32 4
  %items = load ptr, ptr %items.at
  br label %next
next:  ; Neither list is ever empty.
  %i = phi i64 [0, %start], [%after, %next]
  %buffer.at = getelementptr ptr, ptr %items, i64 %i
  %buffer = load ptr, ptr %buffer.at
  %data.at = getelementptr %Buffer, ptr %buffer, i64 0, i32 3
  %data = load ptr, ptr %data.at
  %place = getelementptr ptr, ptr %into, i64 %i
  store ptr %data, ptr %place
  %after = add i64 %i, 1
  %more = icmp slt i64 %after, %count
  br i1 %more, label %next, label %done
done:
  %end = getelementptr ptr, ptr %into, i64 %count
  ret ptr %end
}

; Writes the addresses of a call's operands and then its results, and gives the last.
define ptr @jaxplan_buffers(ptr %frame, ptr %buffers) {
  %args = getelementptr %Frame, ptr %frame, i64 0, i32 5
  %results = getelementptr %Frame, ptr %frame, i64 0, i32 6
  %middle = call ptr @copy(ptr %args, ptr %buffers)
  %end = call ptr @copy(ptr %results, ptr %middle)
  %last.at = getelementptr ptr, ptr %end, i64 -1
  %last = load ptr, ptr %last.at
  ret ptr %last
}

define internal void @work(ptr %job) {
  %taken = getelementptr %Job, ptr %job, i64 0, i32 2
  %share = atomicrmw add ptr %taken, i64 1 monotonic
  %fields.at = getelementptr %Job, ptr %job, i64 0, i32 3
  %fields = load {ptr, ptr, ptr, i64}, ptr %fields.at
  %kernel = extractvalue {ptr, ptr, ptr, i64} %fields, 0
  %buffers = extractvalue {ptr, ptr, ptr, i64} %fields, 1
  %scratch = extractvalue {ptr, ptr, ptr, i64} %fields, 2
  %bytes = extractvalue {ptr, ptr, ptr, i64} %fields, 3
  %offset = mul i64 %share, %bytes
  %own = getelementptr i8, ptr %scratch, i64 %offset
  %queue = getelementptr %Job, ptr %job, i64 0, i32 8
  call void %kernel(ptr %buffers, ptr %queue, ptr %own)
  ret void
}

define internal void @release(ptr %job) {
  %holders = atomicrmw sub ptr %job, i64 1 acq_rel
  %was.last = icmp eq i64 %holders, 1
  br i1 %was.last, label %free, label %done
free:
  call void @free(ptr %job)
  br label %done
done:
  ret void
}

define internal void @help(ptr %job) {
  %own.fenv = alloca [16 x i64]
  %state = getelementptr %Job, ptr %job, i64 0, i32 1
  %before = atomicrmw add ptr %state, i64 1 acquire
  %is.open = icmp slt i64 %before, 4294967296
  br i1 %is.open, label %run, label %done
run:
  %fenv = getelementptr %Job, ptr %job, i64 0, i32 7
  call i32 @fegetenv(ptr %own.fenv)
  call i32 @fesetenv(ptr %fenv)
  call void @work(ptr %job)
  call i32 @fesetenv(ptr %own.fenv)
  br label %done
done:
  %unused = atomicrmw sub ptr %state, i64 1 release
  call void @release(ptr %job)
  ret void
}

; Asks for one more helper, if a core is free and XLA has a pool.
define internal i1 @recruit(ptr %frame, ptr %job) {
  %request = alloca {i64, ptr, ptr, ptr, ptr}
  %held.at = getelementptr %Budget, ptr @budget, i64 0, i32 1
  %callers.at = getelementptr %Budget, ptr @budget, i64 0, i32 2
  %helpers.at = getelementptr %Budget, ptr @budget, i64 0, i32 3
  %cores = load atomic i64, ptr @budget monotonic, align 8
  %held = load atomic i64, ptr %held.at monotonic, align 8
  %callers = load atomic i64, ptr %callers.at monotonic, align 8
  %helpers = atomicrmw add ptr %helpers.at, i64 1 monotonic
  %own = call i64 @llvm.smax.i64(i64 %held, i64 %callers)
  %busy = add i64 %own, %helpers
  %is.free = icmp slt i64 %busy, %cores
  br i1 %is.free, label %ask, label %no
ask:
  %api.at = getelementptr %Frame, ptr %frame, i64 0, i32 2
  %api = load ptr, ptr %api.at
  %context.at = getelementptr %Frame, ptr %frame, i64 0, i32 3
  %context = load ptr, ptr %context.at
  %some = insertvalue {i64, ptr, ptr, ptr, ptr} {i64 40, ptr null, ptr null, ptr @help, ptr null}, ptr %context, 2
  %all = insertvalue {i64, ptr, ptr, ptr, ptr} %some, ptr %job, 4
  store {i64, ptr, ptr, ptr, ptr} %all, ptr %request
  %holders = atomicrmw add ptr %job, i64 1 monotonic
  %schedule.at = getelementptr %Api, ptr %api, i64 0, i32 5
  %schedule = load ptr, ptr %schedule.at
  %error = call ptr %schedule(ptr %request)
  %is.scheduled = icmp eq ptr %error, null
  br i1 %is.scheduled, label %yes, label %refused
yes:
  ret i1 true
refused:
  %disposal = insertvalue {i64, ptr, ptr} {i64 24, ptr null, ptr null}, ptr %error, 2
  store {i64, ptr, ptr} %disposal, ptr %request
  %destroy.at = getelementptr %Api, ptr %api, i64 0, i32 1
  %destroy = load ptr, ptr %destroy.at
  call void %destroy(ptr %request)
  call void @release(ptr %job)
  br label %no
no:
  %unused = atomicrmw sub ptr %helpers.at, i64 1 monotonic
  ret i1 false
}

; Lets no more helpers start, and waits for those that have: briefly awake, and then asleep.
define internal void @close(ptr %job) {
start:
  %state = getelementptr %Job, ptr %job, i64 0, i32 1
  %unused = atomicrmw add ptr %state, i64 4294967296 acquire
  br label %look
look:
  %looks = phi i64 [0, %start], [%more, %yield], [%more, %sleep]
  %more = add i64 %looks, 1
  %now = load atomic i64, ptr %state acquire, align 8
  %is.over = icmp eq i64 %now, 4294967296
  br i1 %is.over, label %done, label %wait
wait:
  %is.early = icmp slt i64 %looks, 2000
  br i1 %is.early, label %yield, label %sleep
yield:
  call i32 @sched_yield()
  br label %look
sleep:
  call i32 @usleep(i32 50)
  br label %look
done:
  ret void
}

; Runs a kernel. Its first operand starts with the most threads that it can use, and its last result
; is scratch memory with `bytes` for each of them. `buffers` has room for every address.
define void @jaxplan_run(ptr %frame, ptr %kernel, ptr %buffers, i64 %bytes) {
start:
  %queue = alloca i64
  %is.answered = call i1 @jaxplan_answered(ptr %frame)
  br i1 %is.answered, label %done, label %unpack
unpack:
  %scratch = call ptr @jaxplan_buffers(ptr %frame, ptr %buffers)
  %sizes = load ptr, ptr %buffers
  %threads = load i32, ptr %sizes
  %wants.help = icmp sgt i32 %threads, 1
  br i1 %wants.help, label %allocate, label %alone
allocate:
  %job = call ptr @calloc(i64 1, i64 ptrtoint (ptr getelementptr (%Job, ptr null, i64 1) to i64))
  %has.job = icmp ne ptr %job, null
  br i1 %has.job, label %open, label %alone
alone:
  store i64 0, ptr %queue
  call void %kernel(ptr %buffers, ptr %queue, ptr %scratch)
  br label %done
open:
  store i64 1, ptr %job
  %one = insertvalue {ptr, ptr, ptr, i64} poison, ptr %kernel, 0
  %two = insertvalue {ptr, ptr, ptr, i64} %one, ptr %buffers, 1
  %three = insertvalue {ptr, ptr, ptr, i64} %two, ptr %scratch, 2
  %fields = insertvalue {ptr, ptr, ptr, i64} %three, i64 %bytes, 3
  %fields.at = getelementptr %Job, ptr %job, i64 0, i32 3
  store {ptr, ptr, ptr, i64} %fields, ptr %fields.at
  %fenv = getelementptr %Job, ptr %job, i64 0, i32 7
  call i32 @fegetenv(ptr %fenv)
  %callers.at = getelementptr %Budget, ptr @budget, i64 0, i32 2
  %others = atomicrmw add ptr %callers.at, i64 1 monotonic
  br label %count
count:
  %helpers = phi i32 [0, %open], [%team, %ask]
  %team = add i32 %helpers, 1
  %is.short = icmp slt i32 %team, %threads
  br i1 %is.short, label %ask, label %run
ask:
  %has.joined = call i1 @recruit(ptr %frame, ptr %job)
  br i1 %has.joined, label %count, label %run
run:
  call void @work(ptr %job)
  call void @close(ptr %job)
  %helpers.at = getelementptr %Budget, ptr @budget, i64 0, i32 3
  %borrowed = zext i32 %helpers to i64
  %unused.1 = atomicrmw sub ptr %helpers.at, i64 %borrowed monotonic
  %unused.2 = atomicrmw sub ptr %callers.at, i64 1 monotonic
  call void @release(ptr %job)
  br label %done
done:
  ret void
}

; Starts a CUDA kernel on XLA's stream, through the driver's cuLaunchKernel. `buffers` and `places`
; each have room for `count` addresses. It gives an error, or null.
define ptr @jaxplan_launch(ptr %frame, ptr %buffers, ptr %places, i64 %count, ptr %launch, ptr %kernel, i32 %blocks, i32 %threads) {
start:
  %request = alloca {i64, ptr, ptr, ptr}
  %is.answered = call i1 @jaxplan_answered(ptr %frame)
  br i1 %is.answered, label %done, label %unpack
unpack:
  call ptr @jaxplan_buffers(ptr %frame, ptr %buffers)
  br label %next
next:  ; The driver takes the address of each argument.
  %i = phi i64 [0, %unpack], [%after, %next]
  %buffer = getelementptr ptr, ptr %buffers, i64 %i
  %place = getelementptr ptr, ptr %places, i64 %i
  store ptr %buffer, ptr %place
  %after = add i64 %i, 1
  %more = icmp slt i64 %after, %count
  br i1 %more, label %next, label %ask
ask:
  %api.at = getelementptr %Frame, ptr %frame, i64 0, i32 2
  %api = load ptr, ptr %api.at
  %context.at = getelementptr %Frame, ptr %frame, i64 0, i32 3
  %context = load ptr, ptr %context.at
  %question = insertvalue {i64, ptr, ptr, ptr} {i64 32, ptr null, ptr null, ptr null}, ptr %context, 2
  store {i64, ptr, ptr, ptr} %question, ptr %request
  %get.at = getelementptr %Api, ptr %api, i64 0, i32 3
  %get = load ptr, ptr %get.at
  %refusal = call ptr %get(ptr %request)
  %has.stream = icmp eq ptr %refusal, null
  br i1 %has.stream, label %run, label %refused
refused:
  ret ptr %refusal
run:
  %stream.at = getelementptr ptr, ptr %request, i64 3
  %stream = load ptr, ptr %stream.at
  %status = call i32 %launch(ptr %kernel, i32 %blocks, i32 1, i32 1, i32 %threads, i32 1, i32 1, i32 0, ptr %stream, ptr %places, ptr null)
  %has.started = icmp eq i32 %status, 0
  br i1 %has.started, label %done, label %failed
failed:
  store {i64, ptr, ptr, i32} {i64 28, ptr null, ptr @failure, i32 13}, ptr %request  ; 13 is INTERNAL.
  %create.at = getelementptr %Api, ptr %api, i64 0, i32 0, i32 6  ; Error_Create
  %create = load ptr, ptr %create.at
  %error = call ptr %create(ptr %request)
  ret ptr %error
done:
  ret ptr null
}

@failure = private constant [49 x i8] c"the CUDA driver could not start a jaxplan kernel\00"
