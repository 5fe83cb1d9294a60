#pragma once

#include <string>

namespace muster {

// From now on, a SIGABRT from another process first prints the calling thread's stack to stderr.
// It then takes the course that it would have, such as that of Python's faulthandler.
void PrintStackOnAbort();

// Makes this thread the one whose stack CaptureStack() gives. The signal is one that few programs
// use, and a program that handles it itself is left alone.
void AllowStackCapture();
int StackSignal();
// A runtime's own handler for that signal may write its stack to this file, and must then pass the
// signal on. No native stack is added to that.
int StackFile();

// From another thread. It takes at most a moment, whatever that one is doing.
std::string CaptureStack();

}  // namespace muster
