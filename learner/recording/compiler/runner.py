"""The native loops that call kernels: the caller's, and that of a thread which helps it.

A kernel is `i1 kernel(ptr table, i64 part, i64 parts)`. The caller posts one that can be divided on
a board, and whoever is there claims its parts one by one. So a helper that is late, or absent,
holds nobody up.
"""

from repertory.learner.recording.compiler.ir import MAX_PARTS

# The board's words of 64 bits, in cache lines of 16. The first is the ticket: a kernel's number
# × 256 + its parts. A part's claim is the last ticket under which it was taken. The grain is the
# least work of a part, as a power of 2.
_CALL, _DONE, _FAULT, _PRESENT, GRAIN, _CLAIMS = 1, 16, 17, 32, 33, 48
BOARD_BYTES = 8 * (_CLAIMS + 16 * MAX_PARTS)
# The caller spins this often for the last part, and then sleeps, which frees its core for a helper
# that has lost its own.
_SPINS = 200_000

_SHARED = f"""
define internal i1 @call(ptr %call, i64 %part, i64 %parts) nounwind {{
  %code = load ptr, ptr %call
  %table = getelementptr i64, ptr %call, i64 4
  %fault = call i1 %code(ptr %table, i64 %part, i64 %parts)
  ret i1 %fault
}}

; Each thread tries its own part first, whose data is likely in its cache.
define internal void @take_parts(ptr %board, i64 %ticket, i64 %own) nounwind {{
entry:
  %parts = and i64 %ticket, 255
  br label %try
try:
  %tried = phi i64 [0, %entry], [%more, %next]
  %turn = add i64 %own, %tried
  %part = urem i64 %turn, %parts
  %line = shl i64 %part, 4
  %word = add i64 %line, {_CLAIMS}
  %claim = getelementptr i64, ptr %board, i64 %word
  %seen = load atomic i64, ptr %claim monotonic, align 8
  %is.free = icmp ult i64 %seen, %ticket
  br i1 %is.free, label %grab, label %next
grab:
  %before = atomicrmw umax ptr %claim, i64 %ticket acq_rel
  %is.mine = icmp ult i64 %before, %ticket
  br i1 %is.mine, label %work, label %next
work:
  ; The board stays as it is until this part is done.
  %call.at = getelementptr i64, ptr %board, i64 {_CALL}
  %call = load ptr, ptr %call.at
  %fault = call i1 @call(ptr %call, i64 %part, i64 %parts)
  br i1 %fault, label %faulted, label %finished
faulted:
  %fault.at = getelementptr i64, ptr %board, i64 {_FAULT}
  store atomic i64 1, ptr %fault.at monotonic, align 8
  br label %finished
finished:
  %done.at = getelementptr i64, ptr %board, i64 {_DONE}
  atomicrmw add ptr %done.at, i64 1 release
  br label %next
next:
  %more = add i64 %tried, 1
  %goes.on = icmp ult i64 %more, %parts
  br i1 %goes.on, label %try, label %end
end:
  ret void
}}
"""

# Calls each kernel of a list of [code, most parts, work, table length, table...] that ends in a
# null pointer. The board may be null.
RUNNER = f"""{_SHARED}
declare i32 @usleep(i32)
declare i64 @llvm.umin.i64(i64, i64)

define internal i1 @run(ptr %call, ptr %board) nounwind {{
entry:
  %most.at = getelementptr i64, ptr %call, i64 1
  %most = load i64, ptr %most.at
  %has.board = icmp ne ptr %board, null
  %divides = icmp ugt i64 %most, 1
  %may.share = and i1 %has.board, %divides
  br i1 %may.share, label %count, label %alone
count:
  %present.at = getelementptr i64, ptr %board, i64 {_PRESENT}
  %present = load atomic i64, ptr %present.at monotonic, align 8
  %grain.at = getelementptr i64, ptr %board, i64 {GRAIN}
  %grain = load i64, ptr %grain.at
  %work.at = getelementptr i64, ptr %call, i64 2
  %work = load i64, ptr %work.at
  %worth = lshr i64 %work, %grain
  %threads = add i64 %present, 1
  %possible = call i64 @llvm.umin.i64(i64 %most, i64 %threads)
  %parts = call i64 @llvm.umin.i64(i64 %possible, i64 %worth)
  %has.help = icmp ugt i64 %parts, 1
  br i1 %has.help, label %post, label %alone
alone:
  %own.fault = call i1 @call(ptr %call, i64 0, i64 1)
  ret i1 %own.fault
post:
  %call.at = getelementptr i64, ptr %board, i64 {_CALL}
  %done.at = getelementptr i64, ptr %board, i64 {_DONE}
  %fault.at = getelementptr i64, ptr %board, i64 {_FAULT}
  store ptr %call, ptr %call.at
  store atomic i64 0, ptr %done.at monotonic, align 8
  store atomic i64 0, ptr %fault.at monotonic, align 8
  %last = load atomic i64, ptr %board monotonic, align 8
  %filled = or i64 %last, 255
  %number = add i64 %filled, 1
  %ticket = or i64 %number, %parts
  store atomic i64 %ticket, ptr %board release, align 8
  call void @take_parts(ptr %board, i64 %ticket, i64 0)
  br label %wait
wait:
  %spins = phi i64 [0, %post], [%spun, %spin], [%spun, %sleep]
  %done = load atomic i64, ptr %done.at acquire, align 8
  %is.over = icmp eq i64 %done, %parts
  br i1 %is.over, label %end, label %spin
spin:
  %spun = add i64 %spins, 1
  %is.patient = icmp ult i64 %spun, {_SPINS}
  br i1 %is.patient, label %wait, label %sleep
sleep:
  call i32 @usleep(i32 1)
  br label %wait
end:
  %fault = load atomic i64, ptr %fault.at monotonic, align 8
  %has.fault = icmp ne i64 %fault, 0
  ret i1 %has.fault
}}

define zeroext i1 @kernel(ptr %first, ptr %board) nounwind {{
entry:
  br label %next
next:
  %call = phi ptr [%first, %entry], [%following, %next]
  %earlier = phi i1 [false, %entry], [%faulted, %next]
  %fault = call i1 @run(ptr %call, ptr %board)
  %faulted = or i1 %earlier, %fault
  %length.at = getelementptr i64, ptr %call, i64 3
  %length = load i64, ptr %length.at
  %table = getelementptr i64, ptr %call, i64 4
  %following = getelementptr i64, ptr %table, i64 %length
  %more = load ptr, ptr %following
  %goes.on = icmp ne ptr %more, null
  br i1 %goes.on, label %next, label %done
done:
  ret i1 %faulted
}}
"""

# Takes parts for `%shift` nanoseconds, or until none has been posted for `%patience`. Returns how
# long it stayed, or 0 in the second case.
HELPER = f"""{_SHARED}
declare i32 @clock_gettime(i32, ptr)

define internal i64 @now(i32 %clock) nounwind {{
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 %clock, ptr %time)
  %seconds = load i64, ptr %time
  %rest.at = getelementptr i64, ptr %time, i64 1
  %rest = load i64, ptr %rest.at
  %whole = mul i64 %seconds, 1000000000
  %sum = add i64 %whole, %rest
  ret i64 %sum
}}

define i64 @kernel(ptr %board, i64 %own, i32 %clock, i64 %shift, i64 %patience) nounwind {{
entry:
  %began = call i64 @now(i32 %clock)
  %present.at = getelementptr i64, ptr %board, i64 {_PRESENT}
  atomicrmw add ptr %present.at, i64 1 monotonic
  br label %look
look:
  %known = phi i64 [0, %entry], [%ticket, %work], [%known, %idle]
  %busy = phi i64 [%began, %entry], [%after, %work], [%busy, %idle]
  %ticket = load atomic i64, ptr %board acquire, align 8
  %is.new = icmp ne i64 %ticket, %known
  br i1 %is.new, label %work, label %idle
work:
  call void @take_parts(ptr %board, i64 %ticket, i64 %own)
  %after = call i64 @now(i32 %clock)
  %worked = sub i64 %after, %began
  %stays = icmp slt i64 %worked, %shift
  br i1 %stays, label %look, label %leave
idle:
  %time = call i64 @now(i32 %clock)
  %waited = sub i64 %time, %busy
  %waits = icmp slt i64 %waited, %patience
  br i1 %waits, label %look, label %leave
leave:
  %result = phi i64 [%worked, %work], [0, %idle]
  atomicrmw sub ptr %present.at, i64 1 monotonic
  ret i64 %result
}}
"""
