package bench

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"testing"
	"testing/synctest"

	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/retry/retry"
)

// The recipes of docs/services.md that export Stats.

func totals(s retry.Stats) map[string]uint64 {
	return map[string]uint64{"attempts": s.Attempts, "retries": s.Retries, "hedges": s.Hedges,
		"throttled": s.Throttled, "gave_up": s.GaveUp, "overloaded": s.Overloaded}
}

// merged adds up the Paces that would have the same labels.
func merged(s retry.Stats) map[[2]string]retry.Pace {
	paces := map[[2]string]retry.Pace{}
	for _, p := range s.Paces {
		labels := [2]string{p.Scope, p.Reason}
		p.Rate += paces[labels].Rate
		p.Waiting += paces[labels].Waiting
		paces[labels] = p
	}
	return paces
}

func prometheusCollector(stats func() retry.Stats) prometheus.Collector {
	return prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		emit := func(name, help string, kind prometheus.ValueType, value float64, labels prometheus.Labels) {
			out <- prometheus.MustNewConstMetric(prometheus.NewDesc("retry_"+name, help, nil, labels), kind, value)
		}
		s := stats()
		for name, n := range totals(s) {
			emit(name+"_total", "See retry.Stats.", prometheus.CounterValue, float64(n), nil)
		}
		emit("waiting", "Calls held now.", prometheus.GaugeValue, float64(s.Waiting), nil)
		for _, p := range merged(s) {
			labels := prometheus.Labels{"scope": p.Scope, "reason": p.Reason}
			emit("pace_rate", "Learned requests a second.", prometheus.GaugeValue, p.Rate, labels)
			emit("pace_waiting", "Calls queued for a pace.", prometheus.GaugeValue, float64(p.Waiting), labels)
		}
	})
}

func observeStats(meter metric.Meter, stats func() retry.Stats) (metric.Registration, error) {
	events, err1 := meter.Int64ObservableCounter("retry.events")
	waiting, err2 := meter.Int64ObservableGauge("retry.waiting")
	paceRate, err3 := meter.Float64ObservableGauge("retry.pace.rate", metric.WithUnit("{request}/s"))
	paceWaiting, err4 := meter.Int64ObservableGauge("retry.pace.waiting")
	if err := errors.Join(err1, err2, err3, err4); err != nil {
		return nil, err
	}
	return meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		s := stats()
		for name, n := range totals(s) {
			o.ObserveInt64(events, int64(n), metric.WithAttributes(attribute.String("event", name)))
		}
		o.ObserveInt64(waiting, int64(s.Waiting))
		for _, p := range merged(s) {
			labels := metric.WithAttributes(attribute.String("scope", p.Scope), attribute.String("reason", p.Reason))
			o.ObserveFloat64(paceRate, p.Rate, labels)
			o.ObserveInt64(paceWaiting, int64(p.Waiting), labels)
		}
		return nil
	}, events, waiting, paceRate, paceWaiting)
}

// twinStats has two Paces with the same labels, as two tenants of one API do.
var twinStats = retry.Stats{
	Attempts: 60, Retries: 5, Hedges: 4, Throttled: 3, GaveUp: 2, Overloaded: 1, Waiting: 9,
	Paces: []retry.Pace{
		{Scope: "GET api /items", Reason: "rate", Rate: 10, Waiting: 4},
		{Scope: "GET api /items", Reason: "rate", Rate: 2.5, Waiting: 3},
		{Scope: "GET api /items", Reason: "failing", Waiting: 1},
	},
}

// scrape returns each series by its name and the values of its labels.
func scrape(t *testing.T, registry *prometheus.Registry) map[string]float64 {
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	series := map[string]float64{}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			name := family.GetName()
			for _, label := range m.GetLabel() {
				name += "," + label.GetValue()
			}
			series[name] = m.GetCounter().GetValue() + m.GetGauge().GetValue()
		}
	}
	return series
}

func TestPrometheusRecipe(t *testing.T) {
	var stats retry.Stats // nothing is paced yet when a collector is registered
	registry := prometheus.NewRegistry()
	registry.MustRegister(prometheusCollector(func() retry.Stats { return stats }))
	stats = twinStats
	want := map[string]float64{
		"retry_attempts_total": 60, "retry_retries_total": 5, "retry_hedges_total": 4,
		"retry_throttled_total": 3, "retry_gave_up_total": 2, "retry_overloaded_total": 1, "retry_waiting": 9,
		"retry_pace_rate,rate,GET api /items": 12.5, "retry_pace_waiting,rate,GET api /items": 7,
		"retry_pace_rate,failing,GET api /items": 0, "retry_pace_waiting,failing,GET api /items": 1,
	}
	if got := scrape(t, registry); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestPrometheusRecipeForSeveralTransports(t *testing.T) {
	registry := prometheus.NewRegistry()
	for _, name := range []string{"billing", "search"} {
		labelled := prometheus.WrapRegistererWith(prometheus.Labels{"client": name}, registry)
		labelled.MustRegister(prometheusCollector(func() retry.Stats { return twinStats }))
	}
	if got := scrape(t, registry); got["retry_attempts_total,billing"] != 60 || got["retry_attempts_total,search"] != 60 {
		t.Errorf("got %v", got)
	}
}

// Two tenants meet a limit each, through a real Transport.
func TestPrometheusRecipeOverATransport(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limits := map[string]admitter{"a": bucketLimit(10), "b": bucketLimit(10)}
		url, base := inMemory(t, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			if limits[req.Header.Get("Tenant")]().wait > 0 {
				w.WriteHeader(http.StatusTooManyRequests)
			}
		}))
		transport, registry := &retry.Transport{Transport: base}, prometheus.NewRegistry()
		registry.MustRegister(prometheusCollector(transport.Stats))

		const jobs = 400
		completeAll(t, jobs, 16, func(job int) error {
			tenant := []string{"a", "b"}[job%2]
			req, err := http.NewRequestWithContext(retry.WithKey(t.Context(), tenant), http.MethodGet, url+"/items", nil)
			if err != nil {
				return err
			}
			req.Header.Set("Tenant", tenant)
			return consume(transport.RoundTrip(req))
		})
		got, paces := scrape(t, registry), transport.Stats().Paces
		if len(paces) != 2 || got["retry_pace_rate,rate,"+paces[0].Scope] != paces[0].Rate+paces[1].Rate ||
			got["retry_attempts_total"] != jobs+got["retry_retries_total"] {
			t.Errorf("got %v from %v", got, transport.Stats())
		}
	})
}

func TestOpenTelemetryRecipe(t *testing.T) {
	reader := sdkmetric.NewManualReader()
	meter := sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)).Meter("test")
	if _, err := observeStats(meter, func() retry.Stats { return twinStats }); err != nil {
		t.Fatal(err)
	}
	var collected metricdata.ResourceMetrics
	if err := reader.Collect(t.Context(), &collected); err != nil {
		t.Fatal(err)
	}
	got := map[string]float64{}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		switch data := m.Data.(type) {
		case metricdata.Sum[int64]:
			addPoints(got, m.Name, data.DataPoints)
		case metricdata.Gauge[int64]:
			addPoints(got, m.Name, data.DataPoints)
		case metricdata.Gauge[float64]:
			addPoints(got, m.Name, data.DataPoints)
		}
	}
	want := map[string]float64{
		"retry.events,attempts": 60, "retry.events,retries": 5, "retry.events,hedges": 4,
		"retry.events,throttled": 3, "retry.events,gave_up": 2, "retry.events,overloaded": 1, "retry.waiting": 9,
		"retry.pace.rate,rate,GET api /items": 12.5, "retry.pace.waiting,rate,GET api /items": 7,
		"retry.pace.rate,failing,GET api /items": 0, "retry.pace.waiting,failing,GET api /items": 1,
	}
	if !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func addPoints[N int64 | float64](series map[string]float64, name string, points []metricdata.DataPoint[N]) {
	for _, point := range points {
		labels := ""
		for _, label := range point.Attributes.ToSlice() {
			labels += "," + label.Value.AsString()
		}
		series[name+labels] = float64(point.Value)
	}
}
