package redistest

import (
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"
)

const workerEnv = "RETRY_TEST_WORKER"

// IsWorker reports whether this process was started by Fleet.
func IsWorker() bool { return os.Getenv(workerEnv) != "" }

// Worker is IsWorker, but first does a worker's job with work. The test must then return.
func Worker[Job, Result any](t *testing.T, work func(Job) Result) bool {
	if !IsWorker() {
		return false
	}
	out := json.NewEncoder(os.Stdout)
	must(t, out.Encode("ready"))
	var job Job
	must(t, json.NewDecoder(os.Stdin).Decode(&job))
	must(t, out.Encode(work(job)))
	return true
}

// Fleet runs t's top-level test, which must begin by calling Worker, in n more
// processes. Once all are ready it gives each the job that newJob then makes. It
// returns a function that waits for their results.
func Fleet[Result any](t *testing.T, n int, newJob func() any) (wait func() []Result) {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	test, _, _ := strings.Cut(t.Name(), "/")
	jobs, outputs := make([]*json.Encoder, n), make([]*json.Decoder, n)
	cmds := make([]*exec.Cmd, n)
	for i := range n {
		cmd := exec.CommandContext(t.Context(), self, "-test.run=^"+test+"$")
		cmd.Env, cmd.Stderr = append(os.Environ(), workerEnv+"=1"), t.Output()
		stdin, err := cmd.StdinPipe()
		must(t, err)
		stdout, err := cmd.StdoutPipe()
		must(t, err)
		must(t, cmd.Start())
		t.Cleanup(func() { _ = cmd.Wait() })
		cmds[i], jobs[i], outputs[i] = cmd, json.NewEncoder(stdin), json.NewDecoder(stdout)
	}
	for _, output := range outputs {
		must(t, output.Decode(new(string)))
	}
	job := newJob()
	for _, input := range jobs {
		must(t, input.Encode(job))
	}
	return func() []Result {
		t.Helper()
		results := make([]Result, n)
		for i, output := range outputs {
			must(t, output.Decode(&results[i]))
		}
		for _, cmd := range cmds {
			must(t, cmd.Wait())
		}
		return results
	}
}
