// An operator on client-go. README.md says what it does.
package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/client-go/util/workqueue"
)

var widgets = schema.GroupVersionResource{Group: "example.com", Version: "v1", Resource: "widgets"}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func listen(variable string) {
	if addr := os.Getenv(variable); addr != "" {
		ok := http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})
		go func() { log.Fatal(http.ListenAndServe(addr, ok)) }()
	}
}

func serve(api dynamic.NamespaceableResourceInterface, widget *unstructured.Unstructured) error {
	if served, _, _ := unstructured.NestedBool(widget.Object, "status", "served"); served {
		return nil
	}
	fmt.Println("effect:", widget.GetName())
	seconds, _, _ := unstructured.NestedInt64(widget.Object, "spec", "blockSeconds")
	time.Sleep(time.Duration(seconds) * time.Second)
	patch := []byte(`{"status": {"served": true}}`)
	_, err := api.Namespace(widget.GetNamespace()).Patch(context.Background(), widget.GetName(), types.MergePatchType, patch, meta.PatchOptions{})
	return err
}

// work returns once stop is done and the step in hand is finished.
func work(stop context.Context, config *rest.Config) {
	listen("LEADER_ADDR")
	api := dynamic.NewForConfigOrDie(config).Resource(widgets)
	queue := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[string]())
	store, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ObjectType: &unstructured.Unstructured{},
		ListerWatcher: &cache.ListWatch{
			ListFunc:  func(options meta.ListOptions) (runtime.Object, error) { return api.List(stop, options) },
			WatchFunc: func(options meta.ListOptions) (watch.Interface, error) { return api.Watch(stop, options) },
		},
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc: func(widget any) { queue.Add(must(cache.MetaNamespaceKeyFunc(widget))) },
		},
	})
	go informer.Run(stop.Done())
	context.AfterFunc(stop, queue.ShutDown)
	for key, _ := queue.Get(); stop.Err() == nil; key, _ = queue.Get() {
		if widget, exists, _ := store.GetByKey(key); exists {
			if err := serve(api, widget.(*unstructured.Unstructured)); err != nil {
				log.Print(err)
				queue.AddRateLimited(key)
			}
		}
		queue.Done(key)
	}
}

// lead keeps the Lease until the work has ended, with controller-runtime's default times.
func lead(stop context.Context, config *rest.Config, lease string) {
	const renewDeadline = 10 * time.Second
	identity := resourcelock.ResourceLockConfig{Identity: string(uuid.NewUUID())}
	election, resign := context.WithCancel(context.Background())
	stopWaiting := context.AfterFunc(stop, resign)
	leaderelection.RunOrDie(election, leaderelection.LeaderElectionConfig{
		Lock:            must(resourcelock.NewFromKubeconfig("leases", "default", lease, identity, config, renewDeadline)),
		LeaseDuration:   15 * time.Second,
		RenewDeadline:   renewDeadline,
		RetryPeriod:     2 * time.Second,
		ReleaseOnCancel: true,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(context.Context) {
				stopWaiting()
				fmt.Println("leading")
				work(stop, config)
				resign()
			},
			OnStoppedLeading: func() {
				if stop.Err() == nil {
					log.Fatal("lost the election")
				}
			},
		},
	})
}

func main() {
	seconds, _ := strconv.Atoi(os.Getenv("START_SECONDS"))
	time.Sleep(time.Duration(seconds) * time.Second)
	stop, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	config := must(clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG")))
	listen("HTTP_ADDR")
	if lease := os.Getenv("ELECTION"); lease != "" {
		lead(stop, config, lease)
	} else {
		work(stop, config)
	}
}
