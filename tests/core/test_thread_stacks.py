from support.processes import python


def test_stacks_can_be_read_while_finalizers_let_their_threads_return_and_end():
    python(
        """
        import gc, threading, time
        from gpu_dash.core import thread_stacks

        class Garbage:
            def __init__(self):
                self.cycle = self

            def __del__(self):
                time.sleep(0.0002)

        def descend(depth):
            return descend(depth - 1) if depth else time.sleep(0.00005)

        def start_threads():
            while True:
                thread = threading.Thread(target=descend, args=(20,), daemon=True)
                thread.start()
                descend(30)
                thread.join()

        threading.Thread(target=start_threads, daemon=True).start()
        gc.set_threshold(5)
        names = set()
        for number in range(2000):
            Garbage(), [[] for _ in range(number % 5)]  # The next collection comes at a varying point.
            for innermost in thread_stacks.innermost_frames().values():
                names.update(frame.f_code.co_name for frame in thread_stacks.outwards_from(innermost))
            time.sleep(0)
        assert {"descend", "start_threads"} <= names and gc.isenabled()
        """
    )
